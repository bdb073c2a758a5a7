// resident_level: one whole TV-L1 level of many pairs, with the solver's state on chip throughout.
//
// A pair is cut into horizontal bands, one block each. Neighbouring bands trade one edge row per half-step
// through tagged mailboxes in global memory (L2), so all bands of a pair must run at once. If they do not, the
// waits give up after `patience` polls, `*stalled` is set and the result is void: the host then uses tvl1_tiled.cu.
//
// In:  images (slots, height + 2 BORDER, width + 2 BORDER); pairs (N, 2); coarse (N, 2, coarse_height, coarse_width).
// Out: flow (N, 2, height, width).
// Zeroed: post, float4: a ticket counter, then per band 2 ballots and, if bands > 1, 6 * lanes letters.
// Launch: N * bands blocks of lanes * groups threads, rounded up to whole warps. CPU twin: devices/cpu/tvl1.py.
// nvrtc: --use_fast_math --fmad=false
#include "common.cuh"
#include "sample.cuh"
#include "tvl1_tile.cuh"

// A letter is three floats and a sequence number, read and written as one 128-bit word.
#ifndef EMULATED
__device__ __forceinline__ void put(float4* slot, float a, float b, float c, int tag) {
    asm volatile("{.reg .b64 lo, hi; .reg .b128 w; mov.b64 lo, {%1, %2}; mov.b64 hi, {%3, %4};"
                 "mov.b128 w, {lo, hi}; st.relaxed.gpu.global.b128 [%0], w;}"
                 :: "l"(slot), "f"(a), "f"(b), "f"(c), "f"(__int_as_float(tag)));
}
__device__ __forceinline__ float4 peek(const float4* slot) {
    float4 v;
    asm volatile("{.reg .b64 lo, hi; .reg .b128 w; ld.relaxed.gpu.global.b128 w, [%4];"
                 "mov.b128 {lo, hi}, w; mov.b64 {%0, %1}, lo; mov.b64 {%2, %3}, hi;}"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(slot));
    return v;
}
#endif
__device__ __forceinline__ bool stale(float4 letter, int tag) { return __float_as_int(letter.w) != tag; }

__device__ __forceinline__ void send(float4* box, int lanes, const float (&a)[4], const float (&b)[4], int tag) {
    put(box, a[0], a[1], a[2], tag);
    put(box + lanes, b[0], b[1], b[2], tag);
    put(box + 2 * lanes, a[3], b[3], 0.f, tag);
}

// Waits for a row of both components, and leaves it in an Edge slot.
__device__ __forceinline__ void receive(const float4* box, int lanes, float4* edge, int tag, int& patience) {
    float4 a, b, c;
    do {
        a = peek(box), b = peek(box + lanes), c = peek(box + 2 * lanes);
    } while ((stale(a, tag) | stale(b, tag) | stale(c, tag)) && --patience > 0);
    a.w = c.x, b.w = c.y;
    edge[0] = a, edge[Tile::TO_V] = b;
}

extern "C" __global__ void __launch_bounds__(512, 1) resident_level(
    const Level level, const int bands, const float* __restrict__ images, const int2* __restrict__ pairs,
    const float* __restrict__ coarse, float* __restrict__ flow, float4* post, int patience, int* stalled)
{
    const int t = threadIdx.x, width = level.width, height = level.height, lanes = level.lanes;
    Scratch& s = scratch(level);

    // Tickets follow start order, so the bands of the oldest unfinished pair are always running.
    if (t == 0) s.ticket = *(volatile int*)stalled ? -1 : atomicAdd(reinterpret_cast<int*>(post), 1);
    __syncthreads();
    const int ticket = s.ticket, pair = ticket / bands, band = ticket % bands;
    if (ticket < 0) return;
    const int group = t / lanes, lane = t % lanes;
    const int left = width - 4 * lanes, top = height - (bands - band) * level.groups * ROWS;
    const bool last_group = group == level.groups - 1;
    const bool mails_up = group == 0 && band > 0, mails_down = last_group && band < bands - 1;
    float4* const inbox = post + 1 + 2 * gridDim.x + (size_t)ticket * 6 * lanes + lane;  // from above, then from below

    // Visits this band's pixels in memory order. `slot` points into Planes::gx.
    auto each_pixel = [&](auto visit) {
#pragma unroll 1
        for (int i = t; i < 4 * (int)blockDim.x; i += blockDim.x) {
            const int g = i / (4 * lanes), x = left + i - g * 4 * lanes;
            float* const column = &shared_memory<Planes>()[i / 128].gx[0][0].x + i % 128;
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const int y = top + g * ROWS + r;
                visit(column + 128 * r, x, y, x >= 0 && y >= 0 && g < level.groups);
            }
        }
    };
    constexpr int GY = 4 * Tile::GY, RHO = 4 * Tile::RHO;

    // Between warps, the planes gx and gy hold the flow.
    each_pixel([&](float* slot, int x, int y, bool inside) {
        const float u = start_flow(level, coarse, pair, 0, max(x, 0), min(max(y, 0), height - 1));
        const float v = start_flow(level, coarse, pair, 1, max(x, 0), min(max(y, 0), height - 1));
        slot[0] = inside ? u : 0.f, slot[GY] = inside ? v : 0.f;
    });
    Tile tile(level, left + 4 * lane, top + group * ROWS);
    __syncthreads();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        unpack(tile.own[32 * r], tile.u[r]), unpack(tile.own[32 * r + Tile::GY], tile.v[r]);
#pragma unroll
        for (int j = 0; j < 4; ++j) tile.pux[r][j] = tile.puy[r][j] = tile.pvx[r][j] = tile.pvy[r][j] = 0.f;
    }
    __syncthreads();

    int step = 0, checks = 0;  // both serve as mail tags; zeroed mail is step 0's zero duals
    auto duals_from_above = [&] {
        if (mails_up) receive(inbox, lanes, tile.own + Tile::EDGE, step, patience);
    };
    auto flow_upwards = [&] {
        if (mails_up) send(inbox - 3 * lanes, lanes, tile.u[0], tile.v[0], step + 1);
    };
    auto dual = [&] {
        tile.dual(level.tau_over_theta, [&] {
            if (mails_down) receive(inbox + 3 * lanes, lanes, tile.below, step + 1, patience);
            else if (last_group) tile.repeat_bottom_row();
        });
        ++step;
        if (mails_down) send(inbox + 6 * lanes, lanes, tile.puy[ROWS - 1], tile.pvy[ROWS - 1], step);
    };

    for (int warp = 0; warp < level.warps; ++warp) {
        const float* const first = image_in_slot(level, images, pairs[pair].x);
        const float* const second = image_in_slot(level, images, pairs[pair].y);
        each_pixel([&](float* slot, int x, int y, bool inside) {
            float3 data = make_float3(0.f, 0.f, 0.f);
            if (inside) data = data_term(level, first, second, x, y, slot[0], slot[GY]);
            slot[0] = data.x, slot[GY] = data.y, slot[RHO] = data.z;
        });
        __syncthreads();

        float budget = 0.f;
#pragma unroll 1
        for (int n = 0; n < level.iterations; ++n) {
            if (!(n % 2 && spend_budget(budget, level.tolerance))) {
                tile.primal<false>(level.theta, 0, duals_from_above);
                flow_upwards();
                __syncthreads();
                dual();
                __syncthreads();
                continue;
            }
            const float change = tile.primal<true>(level.theta, ~0, duals_from_above);
            flow_upwards();
            offer_change(s, change);
            __syncthreads();
            // One warp casts the band's vote and counts all votes. Every band adds them in the same order, so all agree.
            const bool counts = t / 32 == blockDim.x / 64;
            float4* const ballots = post + 1 + (pair * 2 + checks % 2) * bands;
            ++checks;
            if (counts) {
                const float vote = block_change(s);
                if (t % 32 == 0) put(ballots + band, vote, 0.f, 0.f, checks);
            }
            dual();
            if (counts) {
                float sum = 0.f;
                for (int b = t % 32; b < bands; b += 32) {
                    float4 ballot;
                    do ballot = peek(ballots + b); while (stale(ballot, checks) && --patience > 0);
                    sum += ballot.x;
                }
                sum = warp_sum(sum);
                if (t % 32 == 0) s.sum = sum;
            }
            __syncthreads();
            budget = s.sum;
            if (budget <= level.tolerance) break;
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) tile.own[32 * r] = pack(tile.u[r]), tile.own[32 * r + Tile::GY] = pack(tile.v[r]);
        __syncthreads();
    }

    each_pixel([&](float* slot, int x, int y, bool inside) {
        float* const out = flow + (size_t)pair * 2 * width * height + (y * width + x);
        if (inside) out[0] = slot[0], out[width * height] = slot[GY];
    });
    if (patience <= 0) *stalled = 1;
}
