"""Which drivers can run which builds."""

import pytest

from jax_rwkv._binding import extension


@pytest.mark.parametrize(
    ("built", "capability", "driver", "reason"),
    [
        (["80-real", "90"], 90, (13, 0), None),
        (["80-real", "90"], 89, (13, 0), None),
        (["80-real", "90"], 120, (13, 2), None),
        (["80-real", "90"], 120, (14, 0), None),
        (["80-real", "90"], 120, (13, 1), "PTX of CUDA 13.2, and the driver supports CUDA 13.1"),
        (["90-virtual"], 90, (13, 0), "PTX of CUDA 13.2"),
        (["90"], 90, (12, 9), "built with CUDA 13, and the driver supports CUDA 12"),
    ],
)
def test_ptx_needs_a_driver_as_new_as_the_compiler(
    install, monkeypatch, built, capability, driver, reason
):
    install(built, capability, driver=driver)
    monkeypatch.setattr(extension.load(), "nvcc_version", lambda: "13.2.51")
    obstacle = extension.obstacle("cuda", required=False)
    assert obstacle is None if reason is None else reason in obstacle.reason
