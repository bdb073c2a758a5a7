// What every kernel file may use. The CPU emulator (tests/emulator/cuda.hpp) defines EMULATED and
// supplies its own versions of the parts that need a GPU.

#ifndef EMULATED
// The block's dynamic shared memory. The emulator has no static __shared__ variables.
template <class T>
__device__ __forceinline__ T* shared_memory() {
    extern __shared__ float4 memory[];
    return reinterpret_cast<T*>(memory);
}

// Stops the compiler from recomputing a value at every use.
__device__ __forceinline__ float opaque(float value) {
    asm volatile("" : "+f"(value));
    return value;
}
#endif

__device__ __forceinline__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// The start and length of `length` new bytes in a heap. They begin on a word.
__device__ __forceinline__ int2 take_from_heap(int* heap_used, int length) {
    return make_int2(atomicAdd(heap_used, (length + 3) / 4 * 4), length);
}

// The same sum in every lane, added in a fixed order.
__device__ __forceinline__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}
