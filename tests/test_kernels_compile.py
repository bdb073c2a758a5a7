import pytest

from flowprep.devices.cuda.sources import kernel_dir, load_source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and nvidia-cuda-nvrtc")


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("file", sorted(path.stem for path in kernel_dir().glob("*.cu")))
def test_kernels_compile_with_nvrtc(file, architecture):
    source = load_source(file)
    # CuPy adds -default-device by itself.
    options = [option.encode() for option in (*source.options, "-default-device", f"-arch=sm_{architecture}")]
    _, program = nvrtc.nvrtcCreateProgram(source.code.encode(), f"{file}.cu".encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
