def pytest_ignore_collect(collection_path, config):
    # It needs the inside of the real CuPy.
    return (collection_path.name == "test_custom_kernel.py" and config.option.device != "cpu") or None
