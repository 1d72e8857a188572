import os

# The commands would otherwise share compiled code through the user's cache folder.
os.environ["JAXRT_CACHE"] = "off"
