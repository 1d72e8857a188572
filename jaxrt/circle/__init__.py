"""Read and write Circle and TFLite files. Only this folder knows flatbuffers."""

from .flexbuffer import custom_options
from .reader import parse_graph
from .sources import read_graph
from .writer import serialize_graph, write_graph

__all__ = ["custom_options", "parse_graph", "read_graph", "serialize_graph", "write_graph"]
