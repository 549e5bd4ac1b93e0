"""Opening an index without the source around it."""

from streambatch.index.build import index_of
from streambatch.index.discover import discover
from streambatch.index.indexing import Indexing
from streambatch.index.names import NamedData


def open_index(source, *, format=None, storage_options=None):
    named = NamedData.of(source, storage_options, format)
    return index_of(discover(named), named, Indexing(named.locations))
