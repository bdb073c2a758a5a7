// TV-L1's image pyramid.
// images, finer: (slots, height + 2 BORDER, width + 2 BORDER) float32; frame n goes to slot slots[n].
// Launch: one thread per bordered pixel, grid y = frames. CPU twins: devices/cpu/pyramid.py.
// nvrtc: --fmad=false
#include "common.cuh"
#include "sample.cuh"

template <class Source>
__device__ __forceinline__ void fill_slot(const int* slots, float* images, int width, int height, Source source) {
    const int i = thread_number(), pitch = width + 2 * BORDER, area = pitch * (height + 2 * BORDER);
    if (i >= area) return;
    const int x = min(max(i % pitch - BORDER, 0), width - 1), y = min(max(i / pitch - BORDER, 0), height - 1);
    images[(size_t)slots[blockIdx.y] * area + i] = source(x, y);
}

// The finest level, from frames: (N, height, width) uint8.
extern "C" __global__ void widen(const unsigned char* frames, const int* slots, float* images, int width, int height) {
    fill_slot(slots, images, width, height, [&](int x, int y) { return frames[((size_t)blockIdx.y * height + y) * width + x]; });
}

// The next coarser level: pixel x samples the finer level at x * zoom, without blur.
extern "C" __global__ void shrink(
    const float* finer, int fine_width, int fine_height, const int* slots, float* images, int width, int height, float zoom)
{
    const int pitch = fine_width + 2 * BORDER;
    const float* source = finer + (size_t)slots[blockIdx.y] * pitch * (fine_height + 2 * BORDER) + BORDER * (pitch + 1);
    fill_slot(slots, images, width, height, [&](int x, int y) {
        return bilinear(source, pitch, Between(x * zoom, fine_width), Between(y * zoom, fine_height));
    });
}
