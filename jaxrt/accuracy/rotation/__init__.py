"""Turn the spaces in which a transformer computes, so that no channel stands out (QuaRot, SpinQuant)."""
