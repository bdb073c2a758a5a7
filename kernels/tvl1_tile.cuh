// The TV-L1 arithmetic that the resident and the tiled kernel share, so that both give the same bits.
//
// A block is `groups` rows of `lanes` threads. A thread keeps a 4 x ROWS tile of flow and dual variables
// in registers; the linearised data term lives in shared memory. A level is padded on the top and left,
// where a padding pixel's zero duals are exactly the boundary condition.
// devices/level.py explains Level. devices/cuda/tvl1.py mirrors it, ROWS and the size of the shared memory.

constexpr int ROWS = 3;

// devices/cuda/sources.py defines SHARED_PLANES: how many of gx, gy, rho and 1 / (gx² + gy²) lie in shared memory.
// A card that has less of it keeps 3, and computes the last anew in each iteration. With 2, rho is in registers.
constexpr bool INVERSE_IS_SHARED = SHARED_PLANES >= 4, RHO_IS_SHARED = SHARED_PLANES >= 3;
constexpr int MOST_THREADS = RHO_IS_SHARED ? 512 : 384;  // on a multiprocessor, which leaves each 128 or 168 registers

// A pointer that is computed once, so that indexing it takes one instruction.
__device__ __forceinline__ const float* pinned(const float* pointer) {
#ifndef EMULATED
    asm("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
#endif
    return pointer;
}

struct Level {
    int width, height, warps, iterations;
    bool mask_outside, mean_gradient, centred, median;  // the host follows a level with median.cu
    float lambda_theta, theta, tau_over_theta, tolerance, zoom;
    int coarse_width, coarse_height;  // 0 on the coarsest level
    int lanes, groups;
    float coarse_per_x, coarse_per_y;  // the ratios of the two levels' sides
};

// Shared memory is one Planes per warp, then one Edge per 32 lanes for the row below the block, then a Scratch.
// Each slot of `edge` and `side` serves both ways: its owner leaves flow in it for the thread above or to the
// left, which replaces that with its duals.
struct Edge { float4 u[32], v[32]; };
struct Planes {
    float4 data[SHARED_PLANES][ROWS][32];  // the data term, times 2 lambda theta
    Edge edge;
    float side_u[ROWS][32], side_v[ROWS][32];
};
struct Scratch { float change[16], sum; int ticket, band; };

__device__ __forceinline__ Edge* rim_below() { return reinterpret_cast<Edge*>(shared_memory<Planes>() + blockDim.x / 32); }
__device__ __forceinline__ Scratch& scratch(const Level& level) {
    return *reinterpret_cast<Scratch*>(rim_below() + (level.lanes + 31) / 32);
}

__device__ __forceinline__ float4 pack(const float (&v)[4]) { return make_float4(v[0], v[1], v[2], v[3]); }
__device__ __forceinline__ void unpack(float4 from, float (&v)[4]) { v[0] = from.x, v[1] = from.y, v[2] = from.z, v[3] = from.w; }

// A pair's flow on the coarser level, at this level's pixel (x, y).
__device__ __forceinline__ float2 start_flow(const Level& level, const float* __restrict__ coarse, int pair, int x, int y) {
    const int w = level.coarse_width, h = level.coarse_height;
    if (w == 0) return make_float2(0.f, 0.f);
    const float* const u = pinned(coarse + (size_t)pair * 2 * w * h);
    const float half = level.centred ? .5f : 0.f;
    const Between across(fmaxf((x + half) * level.coarse_per_x - half, 0.f), w);
    const Between down(fmaxf((y + half) * level.coarse_per_y - half, 0.f), h);
    const float zoom_x = level.centred ? __fdividef(1.f, level.coarse_per_x) : level.zoom;
    const float zoom_y = level.centred ? __fdividef(1.f, level.coarse_per_y) : level.zoom;
    return make_float2(zoom_x * bilinear(u, w, across, down), zoom_y * bilinear(pinned(u + w * h), w, across, down));
}

__device__ __forceinline__ const float* image_in_slot(const Level& level, const float* images, int slot) {
    return pinned(first_pixel(images, slot, level.width, level.height));
}

// (gx, gy, rho) at pixel (x, y) with flow (u, v).
__device__ __forceinline__ float3 data_term(
    const Level& level, const float* __restrict__ first, const float* __restrict__ second, int x, int y, float u, float v)
{
    const int pitch = level.width + 2 * BORDER, at = y * pitch + x;
    const float to_x = x + u, to_y = y + v, before = first[at];
    float3 warped = bicubic_with_gradient(second, level.width, level.height, to_x, to_y);
    if (level.mean_gradient) {
        const float* const here = pinned(first + at);
        warped.y = fmaf(.25f, here[1] - here[-1], .5f * warped.y);
        warped.z = fmaf(.25f, here[pitch] - here[-pitch], .5f * warped.z);
    }
    const bool lands = (to_x >= -.5f) & (to_x <= level.width - .5f) & (to_y >= -.5f) & (to_y <= level.height - .5f);
    const float k = lands | !level.mask_outside ? 2.f * level.lambda_theta : 0.f, difference = warped.x - before;
    return make_float3(k * warped.y, k * warped.z, k * fmaf(-warped.z, v, fmaf(-warped.y, u, difference)));
}

__device__ __forceinline__ float inverse_square(float gx, float gy) { return __fdividef(1.f, fmaf(gx, gx, fmaf(gy, gy, 1e-20f))); }

__device__ __forceinline__ float4 inverse_squares(const float (&gx)[4], const float (&gy)[4]) {
    return make_float4(
        inverse_square(gx[0], gy[0]), inverse_square(gx[1], gy[1]), inverse_square(gx[2], gy[2]), inverse_square(gx[3], gy[3]));
}

struct Tile {
    float u[ROWS][4], v[ROWS][4], pux[ROWS][4], puy[ROWS][4], pvx[ROWS][4], pvy[ROWS][4];
    float own_rho[ROWS][4];  // unless RHO_IS_SHARED
    float column_one[3], row_zero[ROWS];  // on padding these overflow the dual step's denominator
    float4 *own, *below;  // own: this thread's slot of Planes::data[0][0]; below: an Edge::u slot
    float *side, *right;  // slots of Planes::side_u[0]
    bool topmost, leftmost, rightmost;

    static constexpr int GY = 32 * ROWS, RHO = 2 * GY, INVERSE = 3 * GY, EDGE = SHARED_PLANES * GY;
    static constexpr int TO_V = 32, SIDE_V = 32 * ROWS;

    // (x, y) is the tile's first pixel. Threads beyond the last group are padding throughout.
    __device__ __forceinline__ Tile(const Level& level, int x, int y) {
        const int t = threadIdx.x, group = t / level.lanes, lane = t % level.lanes, under = t + level.lanes;
        const bool idle = group >= level.groups;
        Planes* const planes = shared_memory<Planes>();
        auto keep = [&](auto* slot) {  // the shuffle stops the assembler from deriving it from threadIdx at every use
            char* const base = reinterpret_cast<char*>(planes);
            return reinterpret_cast<decltype(slot)>(base + __shfl_sync(~0u, int(reinterpret_cast<char*>(slot) - base), t % 32));
        };
        own = keep(&planes[t / 32].data[0][0][t % 32]), side = keep(&planes[t / 32].side_u[0][t % 32]);
        right = keep(&planes[(t + 1) / 32].side_u[0][(t + 1) % 32]);
        below = keep(idle ? own + EDGE : group == level.groups - 1 ? &rim_below()[lane / 32].u[lane % 32] : &planes[under / 32].edge.u[under % 32]);
        topmost = group == 0 || idle, leftmost = lane == 0 || idle, rightmost = lane == level.lanes - 1 || idle;
#pragma unroll
        for (int j = 0; j < 3; ++j) column_one[j] = opaque(x + j >= 0 ? 1.f : 1e30f);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            row_zero[r] = opaque(!idle && y + r >= 0 && x + 3 >= 0 ? 0.f : __int_as_float(0x7f800000));
            side[32 * r] = side[32 * r + SIDE_V] = 0.f;
        }
        own[EDGE] = own[EDGE + TO_V] = make_float4(0.f, 0.f, 0.f, 0.f);
    }

    // Updates the flow. If MEASURE, returns the sum of its squared changes over the rows whose bit is in `counted`.
    // `before_top_row` runs last of all, which hides most of the latency of fetching the duals above the block.
    template <bool MEASURE, class Fetch>
    __device__ __forceinline__ float primal(float theta, int counted, Fetch before_top_row) {
        float change = 0.f;
#pragma unroll
        for (int r = ROWS - 1; r >= 0; --r) {
            float above_u[4], above_v[4], gx[4], gy[4], rho[4], inverse[4], row_change = 0.f;
            if (r == 0) before_top_row();
            unpack(r ? pack(puy[r ? r - 1 : 0]) : own[EDGE], above_u);
            unpack(r ? pack(pvy[r ? r - 1 : 0]) : own[EDGE + TO_V], above_v);
            unpack(own[32 * r], gx), unpack(own[32 * r + GY], gy);
            unpack(RHO_IS_SHARED ? own[32 * r + RHO] : pack(own_rho[r]), rho);
            unpack(INVERSE_IS_SHARED ? own[32 * r + INVERSE] : inverse_squares(gx, gy), inverse);
            float left_u = side[32 * r], left_v = side[32 * r + SIDE_V];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float residual = fmaf(gx[j], u[r][j], fmaf(gy[j], v[r][j], rho[j]));
                const float pull = __saturatef(fmaf(-residual, inverse[j], .5f)) - .5f;  // the three-way threshold
                const float new_u = fmaf(theta, pux[r][j] - left_u + puy[r][j] - above_u[j], fmaf(pull, gx[j], u[r][j]));
                const float new_v = fmaf(theta, pvx[r][j] - left_v + pvy[r][j] - above_v[j], fmaf(pull, gy[j], v[r][j]));
                const float du = new_u - u[r][j], dv = new_v - v[r][j];
                if (MEASURE) row_change = fmaf(du, du, fmaf(dv, dv, row_change));
                u[r][j] = new_u, v[r][j] = new_v, left_u = pux[r][j], left_v = pvx[r][j];
            }
            if (MEASURE && (counted >> r & 1)) change += row_change;
            if (!leftmost) side[32 * r] = u[r][0], side[32 * r + SIDE_V] = v[r][0];
        }
        if (!topmost) own[EDGE] = pack(u[0]), own[EDGE + TO_V] = pack(v[0]);
        return change;
    }

    // For a tile on the far edge: makes the forward difference of its last row zero.
    __device__ __forceinline__ void repeat_bottom_row() { below[0] = pack(u[ROWS - 1]), below[TO_V] = pack(v[ROWS - 1]); }

    // Updates the duals. In the block's last group, `before_bottom_row` must put the flow below it into `below`.
    template <class Fetch>
    __device__ __forceinline__ void dual(float k, Fetch before_bottom_row) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int next = r + 1 < ROWS ? r + 1 : r;
            float below_u[4], below_v[4];
            if (r == next) before_bottom_row();
            unpack(r < next ? pack(u[next]) : below[0], below_u);
            unpack(r < next ? pack(v[next]) : below[TO_V], below_v);
            const float right_u = rightmost ? u[r][3] : right[32 * r], right_v = rightmost ? v[r][3] : right[32 * r + SIDE_V];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float one = j < 3 ? column_one[j % 3] : 1.f;
                const float ux = (j < 3 ? u[r][(j + 1) % 4] : right_u) - u[r][j], uy = below_u[j] - u[r][j];
                const float vx = (j < 3 ? v[r][(j + 1) % 4] : right_v) - v[r][j], vy = below_v[j] - v[r][j];
                const float norm_u = fmaf(k, sqrtf(fmaf(ux, ux, uy * uy)), one);
                const float norm_v = fmaf(k, sqrtf(fmaf(vx, vx, vy * vy)), one);
                const float both = __fdividef(1.f, fmaf(norm_u, norm_v, row_zero[r]));
                const float scale_u = both * norm_v, scale_v = both * norm_u;
                pux[r][j] = fmaf(k, ux, pux[r][j]) * scale_u, puy[r][j] = fmaf(k, uy, puy[r][j]) * scale_u;
                pvx[r][j] = fmaf(k, vx, pvx[r][j]) * scale_v, pvy[r][j] = fmaf(k, vy, pvy[r][j]) * scale_v;
            }
            publish_side(r);
        }
        publish_edge();
    }

    __device__ __forceinline__ void publish_side(int r) {
        if (!rightmost) right[32 * r] = pux[r][3], right[32 * r + SIDE_V] = pvx[r][3];
    }
    __device__ __forceinline__ void publish_edge() { below[0] = pack(puy[ROWS - 1]), below[TO_V] = pack(pvy[ROWS - 1]); }
};

// Adds `change` over the block in two steps, with a barrier between them. Any whole warp may take the second.
__device__ __forceinline__ void offer_change(Scratch& s, float change) {
    change = warp_sum(change);
    if (threadIdx.x % 32 == 0) s.change[threadIdx.x / 32] = change;
}
__device__ __forceinline__ float block_change(const Scratch& s) {
    return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? s.change[threadIdx.x % 32] : 0.f);
}

// The stop test, after an even iteration: whether the odd one that follows is measured. If it is, its sum
// of squared changes becomes the budget, and ends the warp if it is at most the tolerance.
__device__ __forceinline__ bool spend_budget(float& budget, float tolerance) {
    budget -= tolerance;
    const bool measure = tolerance > 0.f && budget < tolerance;
    budget -= tolerance;
    return measure;
}
