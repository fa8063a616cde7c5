"""The serializers and compressors that django-redis ships."""

SERIALIZERS = ["pickle.PickleSerializer", "json.JSONSerializer", "msgpack.MSGPackSerializer"]
COMPRESSORS = [
    "identity.IdentityCompressor", "zlib.ZlibCompressor", "gzip.GzipCompressor",
    "lzma.LzmaCompressor", "lz4.Lz4Compressor", "zstd.ZStdCompressor",
]  # fmt: skip
