"""Upper bounds on input sizes, far above normal use. They are checked before allocation."""

MAX_VOXELS = 2**30  # per case, before and after resampling: 1024³. Kernels use int32 indices.
MAX_VALUES = 2**31  # voxels times channels, per case
MAX_CHANNELS = 256
MAX_CLASSES = 256  # label values, including the background
MAX_CROP_VALUES = 2**26  # per deep forest sample: 256³ with four channels
MAX_MODEL_BYTES = 2**32  # uncompressed
MAX_MANIFEST_BYTES = 2**26
