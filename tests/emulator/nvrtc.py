"""Keeps the PTX of each cubin that NVRTC hands out."""

from tests.emulator import remember


def adapt(nvrtc):
    get_cubin = nvrtc.nvrtcGetCUBIN

    def get_cubin_and_ptx(program, cubin):
        result, text = get_cubin(program, cubin), bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, text)
        remember(bytes(cubin), bytes(text))
        return result

    nvrtc.nvrtcGetCUBIN = get_cubin_and_ptx
