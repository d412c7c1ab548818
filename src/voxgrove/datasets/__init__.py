"""Dataset loaders, dataset validation, and generators of synthetic phantoms."""

from voxgrove.datasets._audit import audit
from voxgrove.datasets._gliomas import make_gliomas
from voxgrove.datasets._layouts.brats import load_brats
from voxgrove.datasets._layouts.case_directories import load_case_folders
from voxgrove.datasets._layouts.decathlon import load_decathlon
from voxgrove.datasets._layouts.detection import load_dataset
from voxgrove.datasets._lesions import make_lesions
from voxgrove.datasets._medmnist import load_medmnist
from voxgrove.datasets._tables.loader import load_table

__all__ = [
    "audit",
    "load_brats",
    "load_case_folders",
    "load_dataset",
    "load_decathlon",
    "load_medmnist",
    "load_table",
    "make_gliomas",
    "make_lesions",
]
