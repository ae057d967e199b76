import importlib.util

# launch/gpu_check.sh runs this folder where only pytest is installed.
_NEEDS = {
    "test_properties.py": "hypothesis",
    "test_against_ml_dtypes.py": "ml_dtypes",
    "test_against_torchao.py": "torchao",
}
collect_ignore = [file for file, name in _NEEDS.items() if importlib.util.find_spec(name) is None]
