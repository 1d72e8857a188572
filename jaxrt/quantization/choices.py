"""The schemes and efforts that users choose among. It imports nothing, so that `--help` stays quick."""

SCHEMES = ("w8a8", "w8a16", "w4a8", "w4a16", "w8", "w4")
EFFORTS = ("none", "fast", "best")
