// zlib streams (RFC 1950, 1951) for byte images, each one block with its own Huffman codes.
//
// Flow repeats the byte before, or one in the row above, so only those 8 distances are tried. That compresses
// about as well as ISA-L's hash table does. An image is parsed greedily in segments, one thread each.
//
// data: (N, room) uint8, of which image n fills sizes[n] bytes, in rows of `row` >= 4 bytes. With `row` = 0 it has no rows,
// and only runs are matched.
// Launch: grid y = N, in the order of this file. devices/cuda/deflate.py does that. The CPU uses ISA-L instead.
#include "common.cuh"

constexpr int DISTANCES = 8, SEGMENT = 512, END = 256, FIRST_DISTANCE = 286, SYMBOLS = FIRST_DISTANCE + 30;
constexpr int LONGEST_CODE = 15, HEADER_BITS = 16 + 17 + 19 * 3 + SYMBOLS * 4;

__device__ __forceinline__ int distance_of(int k, int row) { return k ? row + k - 4 : 1; }

// Bit i of same[k]: byte i of these 32 equals the one at distance k before it.
struct alignas(16) Repeats { unsigned same[DISTANCES]; };

// repeats: (N, words). sums: (N, 2), zeroed, for Adler-32. Launch: one thread per 32 bytes.
extern "C" __global__ void find_repeats(
    const unsigned char* data, int room, const int* sizes, int row, Repeats* repeats, unsigned long long* sums)
{
    const int size = sizes[blockIdx.y], words = (room + 31) / 32, start = 32 * thread_number();
    const unsigned char* const image = data + (size_t)blockIdx.y * room;
    unsigned long long sum = 0, weighted = 0;
    if (start < size) {
        auto before = [&](int i) { return i >= 0 && i < size ? (int)image[i] : -1; };
        int above[32 + DISTANCES - 2], previous = before(start - 1);
#pragma unroll
        for (int i = 0; i < 32 + DISTANCES - 2; ++i) above[i] = row ? before(start + i - row - 3) : -1;
        Repeats found = {};
        unsigned plain = 0, ramped = 0;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            const int value = start + i < size ? (int)image[start + i] : -2;
            found.same[0] |= unsigned(value == previous) << i;
#pragma unroll
            for (int k = 1; k < DISTANCES; ++k) found.same[k] |= unsigned(value == above[i + 7 - k]) << i;
            previous = value, plain += max(value, 0), ramped += i * max(value, 0);
        }
        repeats[(size_t)blockIdx.y * words + thread_number()] = found;
        sum = plain, weighted = sum * (size - start) - ramped;
    }
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step), weighted += __shfl_xor_sync(~0u, weighted, step);
    if (threadIdx.x % 32 == 0 && start < size) atomicAdd(sums + 2 * blockIdx.y, sum), atomicAdd(sums + 2 * blockIdx.y + 1, weighted);
}

// A token is a literal byte, or 256 * (1 + k) + length - 3. It stands for one or two symbols, each with extra bits.
struct Symbol { int number, extra_bits, extra; };

__device__ __forceinline__ Symbol bucket(int first, int value, int kept_bits) {
    const int extra_bits = max(0, 31 - __clz(value) - kept_bits);
    return {first + (extra_bits << kept_bits) + (value >> extra_bits), extra_bits, value & ((1 << extra_bits) - 1)};
}

template <class Visit>
__device__ __forceinline__ void each_symbol(int token, int row, Visit visit) {
    visit(token < 256 ? Symbol{token, 0, 0} : token % 256 == 255 ? Symbol{285, 0, 0} : bucket(END + 1, token % 256, 2));
    if (token >= 256) visit(bucket(FIRST_DISTANCE, distance_of(token / 256 - 1, row) - 1, 1));
}

// tokens: (N, SEGMENT, segments) uint16. counts: (N, segments). frequencies: (N, SYMBOLS), zeroed.
// Launch: one thread per segment; SYMBOLS ints of shared memory.
extern "C" __global__ void parse(
    const unsigned char* data, int room, const int* sizes, int row, const Repeats* __restrict__ repeats,
    unsigned short* tokens, int* counts, int* frequencies)
{
    int* const seen = shared_memory<int>();
    for (int i = threadIdx.x; i < SYMBOLS; i += blockDim.x) seen[i] = 0;
    __syncthreads();
    const int segments = (room + SEGMENT - 1) / SEGMENT, segment = thread_number();
    const int end = min(sizes[blockIdx.y], (segment + 1) * SEGMENT);
    const Repeats* const words = repeats + (size_t)blockIdx.y * ((room + 31) / 32);
    int count = 0;
    for (int at = segment * SEGMENT; at < end; ++count) {
        const int most = min(258, end - at);
        int length = 0, best = 0;
        for (unsigned alive = ~0u; alive && length < most;) {  // a word at a time, for the distances that still match
            const Repeats word = words[(at + length) / 32];
            const int shift = (at + length) % 32;
            int longest = 0;
            unsigned through = 0;
#pragma unroll
            for (int k = 0; k < DISTANCES; ++k) {
                const int run = alive >> k & 1 ? __clz(__brev(~(word.same[k] >> shift))) : 0;
                const bool is_cheap = best == 0 && longest >= 3 && run < 32 - shift;  // distance 1 has no extra bits
                if (run > longest + is_cheap) longest = run, best = k;
                through |= unsigned(run == 32 - shift) << k;
            }
            length += longest, alive = through;
        }
        length = min(length, most);
        const int token = length < 3 ? data[(size_t)blockIdx.y * room + at] : 256 * (1 + best) + length - 3;
        tokens[((size_t)blockIdx.y * SEGMENT + count) * segments + segment] = token;
        each_symbol(token, row, [&](Symbol symbol) { atomicAdd(seen + symbol.number, 1); });
        at += length < 3 ? 1 : length;
    }
    if (segment < segments) counts[blockIdx.y * segments + segment] = count;
    __syncthreads();
    for (int i = threadIdx.x; i < SYMBOLS; i += blockDim.x)
        if (seen[i]) atomicAdd(frequencies + blockIdx.y * SYMBOLS + i, seen[i]);
}

// A complete prefix code for one alphabet, by a whole warp: Shannon's lengths, then shortened where that gains most.
__device__ __forceinline__ void build_code(int* weights, int* lengths, int count, int* codes) {
    const int lane = threadIdx.x;
    auto over_warp = [](int value) {
        for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
        return value;
    };
    int total = 0, floored = 0, used = 0;
    for (int i = lane; i < count; i += 32) total += weights[i];
    total = over_warp(total);
    for (int i = lane; i < count; i += 32)  // a floor under rare symbols keeps every code within LONGEST_CODE
        floored += weights[i] = weights[i] ? max(weights[i], (total >> (LONGEST_CODE - 1)) + 1) : 0;
    floored = over_warp(floored);
    for (int i = lane; i < count; i += 32) {
        int length = weights[i] > 0;
        while (length && (weights[i] << length) < floored) ++length;
        lengths[i] = length, used += length ? 1 << (LONGEST_CODE - length) : 0;
    }
    // The longest code's share always divides what is left, so this ends with nothing left.
    for (int left = (1 << LONGEST_CODE) - over_warp(used); left > 0;) {
        long long pick = -1;
        for (int i = lane; i < count; i += 32)
            if (lengths[i] > 1 && 1 << (LONGEST_CODE - lengths[i]) <= left)
                pick = max(pick, (long long)weights[i] << (lengths[i] + 13) | i << 4 | lengths[i]);
        for (int step = 16; step; step /= 2) pick = max(pick, __shfl_xor_sync(~0u, pick, step));
        if ((pick >> 4 & 31) == lane) --lengths[pick >> 4 & 511];
        left -= 1 << (LONGEST_CODE - (pick & 15));
    }
    __syncthreads();
    if (lane <= LONGEST_CODE) {  // lane n numbers the codes of length n, in canonical order
        int next = 0;
        for (int i = 0; i < count; ++i) next += lengths[i] && lengths[i] < lane ? 1 << (lane - lengths[i]) : 0;
        for (int i = 0; i < count; ++i)
            if (lengths[i] == lane) codes[i] = lane ? __brev(next++) >> (32 - lane) << 4 | lane : 0;
    }
}

// codes: (N, SYMBOLS), each its bits in stream order << 4 | its length. Launch: one warp; 2 SYMBOLS ints of shared memory.
extern "C" __global__ void build_codes(const int* frequencies, int* codes) {
    int *const weights = shared_memory<int>(), *const lengths = weights + SYMBOLS;
    for (int i = threadIdx.x; i < SYMBOLS; i += 32) {
        const bool is_needed = i == 0 || i == END || i == FIRST_DISTANCE || i == FIRST_DISTANCE + 1;  // two an alphabet
        weights[i] = max(frequencies[blockIdx.y * SYMBOLS + i], (int)is_needed);
    }
    __syncthreads();
    int* const out = codes + blockIdx.y * SYMBOLS;
    build_code(weights, lengths, FIRST_DISTANCE, out);
    build_code(weights + FIRST_DISTANCE, lengths + FIRST_DISTANCE, SYMBOLS - FIRST_DISTANCE, out + FIRST_DISTANCE);
}

// Calls put(bits, how many) for all that one thread's segment writes.
template <class Put>
__device__ __forceinline__ void each_code(const unsigned short* tokens, const int* counts, int segments, int row, const int* codes, Put put) {
    const int segment = thread_number(), count = counts[blockIdx.y * segments + segment];
    for (int i = 0; i < count; ++i) {
        each_symbol(tokens[((size_t)blockIdx.y * SEGMENT + i) * segments + segment], row, [&](Symbol symbol) {
            const int code = codes[blockIdx.y * SYMBOLS + symbol.number];
            put(code >> 4 | symbol.extra << (code & 15), (code & 15) + symbol.extra_bits);
        });
    }
}

// bits: (N, segments). Launch: one thread per segment.
extern "C" __global__ void measure(const unsigned short* tokens, const int* counts, int segments, int row, const int* codes, int* bits) {
    if (thread_number() >= segments) return;
    int sum = 0;
    each_code(tokens, counts, segments, row, codes, [&](unsigned, int count) { sum += count; });
    bits[blockIdx.y * segments + thread_number()] = sum;
}

// Turns `bits` into each segment's first bit in the stream, and takes room for the stream from the heap.
// heap_used: zeroed. places: (N,), each stream's start and length in bytes. Launch: one block; an int of shared memory a thread.
extern "C" __global__ void place(int* bits, int segments, const int* codes, int* heap_used, int2* places) {
    int *const shares = shared_memory<int>(), *const own = bits + blockIdx.y * segments;
    const int t = threadIdx.x, each = (segments + blockDim.x - 1) / blockDim.x, end = min(segments, (t + 1) * each);
    int share = 0, at = HEADER_BITS;
    for (int i = t * each; i < end; ++i) share += own[i];
    shares[t] = share;
    __syncthreads();
    for (int i = 0; i < t; ++i) at += shares[i];
    for (int i = t * each; i < end; ++i) share = own[i], own[i] = at, at += share;
    if (t < blockDim.x - 1) return;
    const int length = (at + (codes[blockIdx.y * SYMBOLS + END] & 15) + 7) / 8 + 4;
    places[blockIdx.y] = take_from_heap(heap_used, length);
}

// Neighbouring segments share a word, so words are merged into zeroed memory.
struct BitWriter {
    unsigned* word;
    unsigned long long pending;
    int filled;
    __device__ __forceinline__ BitWriter(unsigned* stream, int at) : word(stream + at / 32), pending(0), filled(at % 32) {}
    __device__ __forceinline__ ~BitWriter() { if (filled) atomicOr(word, (unsigned)pending); }
    __device__ __forceinline__ void put(unsigned bits, int count) {
        pending |= (unsigned long long)bits << filled, filled += count;
        if (filled >= 32) atomicOr(word++, (unsigned)pending), pending >>= 32, filled -= 32;
    }
};

// heap: zeroed. Launch: one thread per segment.
extern "C" __global__ void emit(
    const unsigned short* tokens, const int* counts, int segments, int row, const int* codes, const int* first_bits,
    const int2* places, const unsigned long long* sums, const int* sizes, unsigned* heap)
{
    const int segment = thread_number(), n = blockIdx.y;
    if (segment >= segments) return;
    unsigned* const stream = heap + places[n].x / 4;
    BitWriter body(stream, first_bits[n * segments + segment]);
    each_code(tokens, counts, segments, row, codes, [&](unsigned bits, int count) { body.put(bits, count); });
    if (segment < segments - 1) return;

    body.put(codes[n * SYMBOLS + END] >> 4, codes[n * SYMBOLS + END] & 15);
    body.put(0, -body.filled & 7);
    const unsigned adler = (sizes[n] + sums[2 * n + 1]) % 65521 << 16 | (1 + sums[2 * n]) % 65521;
    for (int shift = 24; shift >= 0; shift -= 8) body.put(adler >> shift & 255, 8);

    BitWriter header(stream, 0);
    header.put(0x0178, 16), header.put(1, 1), header.put(2, 2);  // zlib's header; the last block; dynamic codes
    header.put(FIRST_DISTANCE - 257, 5), header.put(SYMBOLS - FIRST_DISTANCE - 1, 5), header.put(19 - 4, 4);
    for (int i = 0; i < 19; ++i) header.put(i < 3 ? 0 : 4, 3);  // no run-length codes, and 4 bits for each length
    for (int i = 0; i < SYMBOLS; ++i) header.put(__brev(codes[n * SYMBOLS + i] & 15) >> 28, 4);
}
