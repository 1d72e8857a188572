"""The statistics that a keyword of `calibrate`, and the flag of the same name, turn on."""

from .channels import ChannelExtremes
from .histograms import Histograms

OPTIONS = {"histograms": Histograms(), "channels": ChannelExtremes()}
