"""Packs and unpacks .nemo archives with Python's tarfile, as NeMo does."""

import io
import tarfile

CONFIG = "model_config.yaml"
WEIGHTS = "model_weights.ckpt"


def pack(path, files, mode="w:", lead="./", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(lead + name)
            # A fraction in the time gives each member a pax header, as in NeMo's archives.
            member.size, member.mtime = len(content), 0.5
            archive.addfile(member, io.BytesIO(content))


def unpack(path):
    """The files of a plain tar that has nothing but files and folders."""
    with tarfile.open(path, "r:") as archive:
        members = [member for member in archive if not member.isdir()]
        assert all(member.isfile() and member.name.startswith("./") for member in members)
        return {member.name[2:]: archive.extractfile(member).read() for member in members}
