"""The study files that ship with the package, and finding a study by its name."""

from pathlib import Path

from tdtorch._utils import validation

_DIRECTORY = Path(__file__).parent
_CHECKOUT_STUDIES = Path("experiments", "studies")


def list_presets() -> dict[str, Path]:
    """Return the file of each preset, by name."""
    return {path.stem: path for path in sorted(_DIRECTORY.glob("*.yaml"))}


def list_checkout_studies() -> dict[str, Path]:
    """Return the studies of a checkout that holds the package or is the working directory."""
    roots = Path(), _DIRECTORY.parents[2]
    return {x.stem: x for root in roots for x in sorted((root / _CHECKOUT_STUDIES).glob("*.yaml"))}


def find_study_file(name_or_path: str) -> Path:
    """Return the file of a preset or of a checkout's study, or the path itself."""
    path = Path(name_or_path)
    if name_or_path not in list_presets() and path.is_file():
        return path
    if path.suffix.lower() in (".yaml", ".yml"):
        raise ValueError(f"there is no file {name_or_path}")
    files = list_checkout_studies() | list_presets()
    return files[validation.resolve_choice("preset", name_or_path, files)]
