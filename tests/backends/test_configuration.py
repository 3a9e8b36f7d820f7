import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad.links as L
from minigrad import Reporter, config, global_config, no_backprop_mode, report, using_config


def on_another_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def test_a_setting_is_restored_even_after_an_error():
    with pytest.raises(KeyError), using_config("train", False):
        with using_config("train", True):
            assert config.train
        assert not config.train
        raise KeyError
    assert config.train


def test_a_setting_belongs_to_its_thread_and_a_default_to_all():
    with using_config("train", False):
        assert on_another_thread(lambda: config.train)
    with using_config("train", False, global_config):
        assert not config.train and not on_another_thread(lambda: config.train)
    assert config.train


def test_overlapping_tasks_keep_their_own_settings_and_reporters():
    async def request(name, turns):
        with no_backprop_mode(), using_config("dtype", name), Reporter() as reporter:
            for _ in range(turns):
                await asyncio.sleep(0)
            report({name: (config.dtype, config.enable_backprop, config.train)})
        return reporter.observation, config.enable_backprop

    async def serve():
        with using_config("train", False):
            return await asyncio.gather(request("float16", 1), request("float64", 2))

    assert asyncio.run(serve()) == [({name: (name, False, False)}, True) for name in ("float16", "float64")]
    assert config.enable_backprop and config.train and config.dtype == np.float32


def test_leaving_a_block_restores_only_its_own_key():
    with using_config("train", False):
        config.debug = True
    assert config.debug
    del config.debug
    assert not config.debug


def test_dtype_chooses_the_parameters_dtype():
    with using_config("dtype", "float64"):
        assert L.Linear(2, 2).W.dtype == L.BatchNormalization(2).avg_var.dtype == np.float64
    assert L.Linear(2, 2).W.dtype == np.float32


@pytest.mark.parametrize(
    ("key", "value"),
    [("use_cudnn", "never"), ("autotune", True), ("type_check", False), ("deterministic", True)],
)
def test_keys_without_effect_on_the_cpu_are_accepted(key, value):
    with using_config(key, value):
        assert getattr(config, key) == value


def test_a_program_may_declare_keys_of_its_own():
    global_config.my_key = 1
    with using_config("my_key", 2):
        assert config.my_key == 2
    assert config.my_key == 1


@pytest.mark.parametrize(
    ("key", "value", "error", "pattern"),
    [
        ("trian", False, ValueError, "the key must be one of .*'train'.*got 'trian'"),
        ("cpu_kernels", "fast", ValueError, "cpu_kernels must be one of .*got 'fast'"),
        ("dtype", "int32", TypeError, "dtype must be float16, float32 or float64, got 'int32'"),
    ],
)
def test_bad_settings(key, value, error, pattern):
    with pytest.raises(error, match=pattern), using_config(key, value):
        pass


def test_cudnn_deterministic_is_deterministic():
    for where in (config, global_config):
        with using_config("cudnn_deterministic", True, where):
            assert config.deterministic and config.cudnn_deterministic and where.cudnn_deterministic
        assert not (config.deterministic or config.cudnn_deterministic)
