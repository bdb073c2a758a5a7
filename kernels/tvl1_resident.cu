// fixed_level, converging_level (with the stop test): one whole TV-L1 level of many pairs, with the solver's state on chip throughout.
//
// A pair is cut into horizontal bands, one block each. Neighbouring bands trade one edge row per half-step
// through tagged mailboxes in global memory (L2), so all bands of a pair must run at once. If they do not, the
// waits give up after `patience` polls, `*stalled` is set and the result is void: the host then uses tvl1_tiled.cu.
//
// In:  images (slots, height + 2 BORDER, width + 2 BORDER); pairs (N, 2); coarse (N, 2, coarse_height, coarse_width).
// Out: flow (N, 2, height, width).
// Zeroed: post, float4: a ticket counter, 2 ballots per block, then if bands > 1 a Mailbox per block and 32 lanes.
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

// Polls until `arrived()`. Once any thread has given up, all soon do.
template <class Poll>
__device__ __forceinline__ void await(Poll arrived, int patience, volatile int* stalled) {
    for (int polls = 1; !arrived(); ++polls) {
        if (polls >= patience || (polls % 256 == 0 && *stalled)) {
            *stalled = 1;
            return;
        }
    }
}

// For the border above a band: its top row's flow goes up, and the duals of the row above it come down.
struct Mailbox { float4 up[3][32], down[3][32]; };

__device__ __forceinline__ void send(float4* box, const float (&a)[4], const float (&b)[4], int tag) {
    put(box, a[0], a[1], a[2], tag);
    put(box + 32, b[0], b[1], b[2], tag);
    put(box + 64, a[3], b[3], 0.f, tag);
}

// Waits for a row of both components, and leaves it in an Edge slot.
__device__ __forceinline__ void receive(const float4* box, float4* edge, int tag, int patience, int* stalled) {
    float4 a, b, c;
    await([&] {
        a = peek(box), b = peek(box + 32), c = peek(box + 64);
        return !(stale(a, tag) | stale(b, tag) | stale(c, tag));
    }, patience, stalled);
    a.w = c.x, b.w = c.y;
    edge[0] = a, edge[Tile::TO_V] = b;
}

// Zero, since a block at work has a ticket >= 0. The compiler cannot know that, or keep what follows from it.
__device__ __forceinline__ int hidden_zero(const Scratch& s) { return s.ticket >> 31; }

// Where this block works. It is made anew from shared memory for each use, which keeps it, and all that
// follows from it, out of the registers that the iterations need.
struct Band {
    Level level;
    int pair, left, top;

    __device__ __forceinline__ Band(const Level& from, int bands) : level(from) {
        const Scratch& s = scratch(from);
        const int zero = hidden_zero(s);
        level.width += zero, level.height += zero, level.lanes += zero;
        pair = s.ticket / bands, left = level.width - 4 * level.lanes;
        top = level.height - ((pair + 1) * bands - s.ticket) * level.groups * ROWS;
    }

    // The pair's u at (x, y) in `flow`. Its v lies one plane further on.
    __device__ __forceinline__ size_t in_flow(int x, int y) const {
        return (size_t)pair * 2 * level.width * level.height + (y * level.width + x);
    }

    // Visits the pixels in memory order. `slot` points into the first of Planes::data; `inside` is false on padding.
    template <class Visit>
    __device__ __forceinline__ void each_pixel(Visit visit) const {
        const float groups_per_pixel = __fdividef(1.f, 4 * level.lanes);
#pragma unroll 1
        for (int i = threadIdx.x; i < 4 * (int)blockDim.x; i += blockDim.x) {
            const int group = (int)((i + .5f) * groups_per_pixel), x = left + i - group * 4 * level.lanes;
            const int y = top + group * ROWS;
            float* const column = &shared_memory<Planes>()[(unsigned)i / 128].data[0][0][0].x + (unsigned)i % 128;
#pragma unroll
            for (int r = 0; r < ROWS; ++r) visit(column + 128 * r, x, y + r, x >= 0 && y + r >= 0 && group < level.groups);
        }
    }
};

template <class Visit>
__device__ __forceinline__ void each_value(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * ROWS; ++i) visit(i / 4, i % 4);
}

#define ARGUMENTS const Level level, const int bands, const float* __restrict__ images, const int2* __restrict__ pairs, \
    const float* __restrict__ coarse, float* __restrict__ flow, float4* post, const int patience, int* stalled

template <bool STOP_TEST>
__device__ __forceinline__ void solve_band(ARGUMENTS) {
    const int t = threadIdx.x, lanes = level.lanes;
    Scratch& s = scratch(level);

    // Tickets follow start order, so the bands of the oldest unfinished pair are always running.
    if (t == 0) s.ticket = *(volatile int*)stalled ? -1 : atomicAdd(reinterpret_cast<int*>(post), 1);
    __syncthreads();
    const int ticket = s.ticket, band = ticket % bands;
    if (ticket < 0) return;
    if (t == 0) s.band = band;
    const int group = t / lanes, lane = t % lanes;
    const bool last_group = group == level.groups - 1;
    const bool mails_up = group == 0 && band > 0, mails_down = last_group && band < bands - 1;
    const int boxes = (lanes + 31) / 32;
    float4* const border = &reinterpret_cast<Mailbox*>(post + 1 + 2 * gridDim.x)[(size_t)ticket * boxes + lane / 32].up[0][lane % 32];
    constexpr int DOWN = 96, GY = 4 * Tile::GY, RHO = 4 * Tile::RHO;

    // Between warps, the planes gx and gy hold the flow.
    const Band whole(level, bands);
    whole.each_pixel([&](float* slot, int x, int y, bool inside) {
        const float2 start = start_flow(level, coarse, whole.pair, max(x, 0), max(y, 0));
        slot[0] = inside ? start.x : 0.f, slot[GY] = inside ? start.y : 0.f;
    });
    Tile tile(level, whole.left + 4 * lane, whole.top + group * ROWS);
    __syncthreads();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) unpack(tile.own[32 * r], tile.u[r]), unpack(tile.own[32 * r + Tile::GY], tile.v[r]);
    each_value([&](int r, int j) { tile.pux[r][j] = tile.puy[r][j] = tile.pvx[r][j] = tile.pvy[r][j] = 0.f; });
    __syncthreads();

    int step = 0, checks = 0;  // both serve as mail tags; zeroed mail is step 0's zero duals
    auto duals_from_above = [&] {
        if (mails_up) receive(border + DOWN, tile.own + Tile::EDGE, step, patience, stalled);
    };
    auto flow_upwards = [&] {
        if (mails_up) send(border, tile.u[0], tile.v[0], step + 1);
    };
    auto dual = [&] {
        float4* const next_border = border + boxes * 2 * DOWN;
        ++step;
        tile.dual(level.tau_over_theta, [&] {
            if (mails_down) receive(next_border, tile.below, step, patience, stalled);
            else if (last_group) tile.repeat_bottom_row();
        });
        if (mails_down) send(next_border + DOWN, tile.puy[ROWS - 1], tile.pvy[ROWS - 1], step);
    };

    for (int warp = 0; warp < level.warps; ++warp) {
        // Sampling needs registers for its 32 taps, so the flow waits in local memory. Left to itself, the
        // assembler would spill part of the state for the iterations too. For sm_120 it ignores `volatile` and
        // does so anyway, unless the array's index is unknown.
        volatile float parking[1][2][ROWS][4];
        auto& parked = parking[hidden_zero(s)];
        each_value([&](int r, int j) { parked[0][r][j] = tile.u[r][j], parked[1][r][j] = tile.v[r][j]; });
        const Band here(level, bands);
        const float* const first = image_in_slot(here.level, images, pairs[here.pair].x);
        const float* const second = image_in_slot(here.level, images, pairs[here.pair].y);
        here.each_pixel([&](float* slot, int x, int y, bool inside) {
            float3 data = make_float3(0.f, 0.f, 0.f);
            if (inside) data = data_term(here.level, first, second, x, y, slot[0], slot[GY]);
            slot[0] = data.x, slot[GY] = data.y;
            if (INVERSE_IS_SHARED) slot[4 * Tile::INVERSE] = inverse_square(data.x, data.y);
            if (RHO_IS_SHARED) slot[RHO] = data.z;
            else if (inside) flow[here.in_flow(x, y)] = data.z;  // on its way to the thread whose tile it is in
        });
        each_value([&](int r, int j) { tile.u[r][j] = parked[0][r][j], tile.v[r][j] = parked[1][r][j]; });
        __syncthreads();
        if (!RHO_IS_SHARED) each_value([&](int r, int j) {
            const int x = here.left + 4 * lane + j, y = here.top + group * ROWS + r;
            tile.own_rho[r][j] = x >= 0 && y >= 0 && group < level.groups ? flow[here.in_flow(x, y)] : 0.f;
        });

        float budget = 0.f;
        for (int done = 0; done < level.iterations; ++done) {
            int plain = STOP_TEST ? 0 : level.iterations;  // iterations before the next measured one
            while (done + plain < level.iterations && !((done + plain) % 2 && spend_budget(budget, level.tolerance))) ++plain;
#pragma unroll 1
            for (done += plain; plain > 0; --plain) {
                tile.primal<false>(level.theta, 0, duals_from_above);
                flow_upwards();
                __syncthreads();
                dual();
                __syncthreads();
            }
            if (!STOP_TEST || done == level.iterations) break;

            const float change = tile.primal<true>(level.theta, ~0, duals_from_above);
            flow_upwards();
            offer_change(s, change);
            __syncthreads();
            // One warp casts the band's vote and counts all votes. Every band adds them in the same order, so all agree.
            const bool counts = t / 32 == blockDim.x / 64;
            float4* const ballots = post + 1 + 2 * (s.ticket - s.band) + checks % 2 * bands;
            ++checks;
            if (counts) {
                const float vote = block_change(s);
                if (t % 32 == 0) put(ballots + s.band, vote, 0.f, 0.f, checks);
            }
            dual();
            if (counts) {
                float sum = 0.f;
                for (int b = t % 32; b < bands; b += 32) {
                    float4 ballot;
                    await([&] { return !stale(ballot = peek(ballots + b), checks); }, patience, stalled);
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

    const Band solved(level, bands);
    const int area = level.width * level.height;
    solved.each_pixel([&](float* slot, int x, int y, bool inside) {
        float* const out = flow + solved.in_flow(x, y);
        if (inside) out[0] = slot[0], out[area] = slot[GY];
    });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) fixed_level(ARGUMENTS) {
    solve_band<false>(level, bands, images, pairs, coarse, flow, post, patience, stalled);
}
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) converging_level(ARGUMENTS) {
    solve_band<true>(level, bands, images, pairs, coarse, flow, post, patience, stalled);
}
