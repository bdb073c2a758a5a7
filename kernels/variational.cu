// The linear systems of the variational solver; kernels/relaxation.cu solves them.
// Arrays are (N, channels, height, pitch) float32 unless noted. CPU twins: devices/cpu/variational.py.
// nvrtc: --use_fast_math
#include "common.cuh"

constexpr float EPSILON_SQUARED = 1e-6f, ZETA_SQUARED = .01f;

// Shares each match among the four pixels around it at this level.
// matches: (N, 3, rows, columns), as methods/matches.py describes. pull: mean displacement u and v, summed weight.
// Launch: one thread per pixel of height x pitch, grid y = N.
extern "C" __global__ void spread(
    const float* __restrict__ matches, int columns, int rows, int origin, int step, float scale_x, float scale_y,
    float* __restrict__ pull, int width, int height, int pitch)
{
    const int at = thread_number(), x = at % pitch, y = at / pitch, area = height * pitch, points = columns * rows;
    if (x >= width || y >= height) return;
    matches += (size_t)blockIdx.y * 3 * points, pull += (size_t)blockIdx.y * 3 * area + at;
    const auto index = [&](float position, float scale) { return ((position + .5f) / scale - .5f - origin) / step; };
    const auto share = [&](int point, float scale, int pixel, int size) {
        const float position = fminf(fmaxf((origin + step * point + .5f) * scale - .5f, 0.f), size - 1.f);
        return fmaxf(1.f - fabsf(position - pixel), 0.f);
    };
    const int left = max((int)ceilf(index(x - 1, scale_x)), 0), right = min((int)floorf(index(x + 1, scale_x)), columns - 1);
    const int top = max((int)ceilf(index(y - 1, scale_y)), 0), bottom = min((int)floorf(index(y + 1, scale_y)), rows - 1);
    float u = 0.f, v = 0.f, total = 0.f;
    for (int row = top; row <= bottom; ++row)
        for (int column = left; column <= right; ++column) {
            const float* const match = matches + row * columns + column;
            const float weight = match[2 * points] * share(column, scale_x, x, width) * share(row, scale_y, y, height);
            u += weight * match[0], v += weight * match[points], total += weight;
        }
    const float inverse = 1.f / fmaxf(total, 1e-20f);
    pull[0] = u * inverse * scale_x, pull[area] = v * inverse * scale_y, pull[2 * area] = total;
}

// The quadratic form of a sum of constraints a du + b dv + c.
struct Tensor {
    float aa, ab, bb, ac, bc, cc;

    __device__ __forceinline__ void add(float a, float b, float c, bool normalised) {
        const float theta = normalised ? 1.f / (a * a + b * b + ZETA_SQUARED) : 1.f, ta = theta * a, tb = theta * b;
        aa += ta * a, ab += ta * b, bb += tb * b, ac += ta * c, bc += tb * c, cc += theta * c * c;
    }
};

constexpr int TILE_X = 32, TILE_Y = 16;  // methods/variational.py has the same constants
constexpr int SPAN = TILE_X + 8, PLANE = SPAN * (TILE_Y + 8);

__device__ __forceinline__ float d5(const float* centre, int step) {
    return (centre[step] - centre[-step]) * (8.f / 12) - (centre[2 * step] - centre[-2 * step]) * (1.f / 12);
}

// Warps each pair's second image by `flow`, and sums the constraints of colour and of gradient constancy.
// images: (slots, 3, height, pitch). tensors: the six entries of each term's Tensor.
// Launch: a block per tile, grid y = N; 12 PLANE floats of shared memory.
extern "C" __global__ void __launch_bounds__(256, 4) linearise(
    const float* __restrict__ images, const int* pairs, const float* __restrict__ flow, int normalised,
    float* __restrict__ tensors, int width, int height, int pitch)
{
    float* const means = shared_memory<float>(), * const changes = means + 3 * PLANE;
    float* const slopes_x = means + 6 * PLANE, * const slopes_y = means + 9 * PLANE;
    const int tiles = (width + TILE_X - 1) / TILE_X, area = height * pitch;
    const int left = blockIdx.x % tiles * TILE_X - 4, top = blockIdx.x / tiles * TILE_Y - 4;
    const float* const first = images + (size_t)pairs[2 * blockIdx.y] * 3 * area;
    const float* const second = images + (size_t)pairs[2 * blockIdx.y + 1] * 3 * area;
    flow += (size_t)blockIdx.y * 2 * area, tensors += (size_t)blockIdx.y * 12 * area;

    for (int i = threadIdx.x; i < PLANE; i += blockDim.x) {
        const int x = min(max(left + i % SPAN, 0), width - 1), y = min(max(top + i / SPAN, 0), height - 1), at = y * pitch + x;
        const float to_x = fminf(fmaxf(x + flow[at], 0.f), width - 1.f), to_y = fminf(fmaxf(y + flow[area + at], 0.f), height - 1.f);
        const int x0 = min((int)to_x, width - 2), y0 = min((int)to_y, height - 2);
        const float fx = to_x - x0, fy = to_y - y0;
#pragma unroll
        for (int c = 0; c < 3; ++c) {
            const float* const corner = second + c * area + y0 * pitch + x0;
            const float upper = fmaf(fx, corner[1] - corner[0], corner[0]);
            const float lower = fmaf(fx, corner[pitch + 1] - corner[pitch], corner[pitch]);
            const float warped = fmaf(fy, lower - upper, upper), own = first[c * area + at];
            means[c * PLANE + i] = .5f * (own + warped), changes[c * PLANE + i] = warped - own;
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < (TILE_X + 4) * (TILE_Y + 4); i += blockDim.x) {
        const int column = i % (TILE_X + 4) + 2, row = i / (TILE_X + 4) + 2;
        const int from = (min(max(top + row, 0), height - 1) - top) * SPAN + min(max(left + column, 0), width - 1) - left;
#pragma unroll
        for (int c = 0; c < 3 * PLANE; c += PLANE) {
            slopes_x[c + row * SPAN + column] = d5(means + c + from, 1);
            slopes_y[c + row * SPAN + column] = d5(means + c + from, SPAN);
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TILE_X * TILE_Y; i += blockDim.x) {
        const int column = i % TILE_X + 4, row = i / TILE_X + 4, x = left + column, y = top + row, at = y * pitch + x;
        if (x >= width || y >= height) continue;
        const float to_x = x + flow[at], to_y = y + flow[area + at];
        Tensor terms[2] = {};
        if (to_x >= -.5f && to_x <= width - .5f && to_y >= -.5f && to_y <= height - .5f) {
#pragma unroll
            for (int c = 0; c < 3; ++c) {
                const int here = c * PLANE + row * SPAN + column;
                const float mixed = d5(slopes_x + here, SPAN);
                terms[0].add(slopes_x[here], slopes_y[here], changes[here], normalised);
                terms[1].add(d5(slopes_x + here, 1), mixed, d5(changes + here, 1), normalised);
                terms[1].add(mixed, d5(slopes_y + here, SPAN), d5(changes + here, SPAN), normalised);
            }
        }
#pragma unroll
        for (int term = 0; term < 2; ++term) {
            float* const out = tensors + 6 * term * area + at;
            const Tensor& t = terms[term];
            out[0] = t.aa, out[area] = t.ab, out[2 * area] = t.bb, out[3 * area] = t.ac, out[4 * area] = t.bc, out[5 * area] = t.cc;
        }
    }
}

__device__ __forceinline__ float robust_slope(float square) { return .5f * rsqrtf(fmaxf(square, 0.f) + EPSILON_SQUARED); }

// Freezes the robust weights at `flow`. The unknown is the whole flow, not its increment over `base`, the flow
// of the warp. system: a11, a12, a22, b1, b2 and the diffusivity.
// stiffness: (slots, 1, height, pitch), read if `edge_aware`. `pull` is read if beta > 0.
// Launch: one thread per pixel of height x pitch, grid y = N.
extern "C" __global__ void weigh(
    const float* __restrict__ tensors, const float* __restrict__ base, const float* __restrict__ flow,
    const float* __restrict__ pull, const float* __restrict__ stiffness, const int* pairs, int edge_aware,
    float colour_weight, float gradient_weight, float alpha, float beta,
    float* __restrict__ system, int width, int height, int pitch)
{
    const int at = thread_number(), x = at % pitch, y = at / pitch, area = height * pitch;
    if (y >= height) return;
    const size_t plane = (size_t)blockIdx.y * area;
    tensors += 12 * plane + at, base += 2 * plane + at, flow += 2 * plane + at, system += 6 * plane + at;
    if (x >= width) {
        for (int k = 0; k < 6; ++k) system[k * area] = 0.f;
        return;
    }
    const float u = flow[0], v = flow[area], u0 = base[0], v0 = base[area], du = u - u0, dv = v - v0;
    float a11 = 0.f, a12 = 0.f, a22 = 0.f, b1 = 0.f, b2 = 0.f;
#pragma unroll
    for (int term = 0; term < 2; ++term) {
        const float* const t = tensors + 6 * term * area;
        const float aa = t[0], ab = t[area], bb = t[2 * area], ac = t[3 * area], bc = t[4 * area];
        const float energy = du * (aa * du + 2.f * (ab * dv + ac)) + dv * (bb * dv + 2.f * bc) + t[5 * area];
        const float k = (term ? gradient_weight : colour_weight) * robust_slope(energy);
        a11 += k * aa, a12 += k * ab, a22 += k * bb, b1 -= k * ac, b2 -= k * bc;
    }
    b1 += a11 * u0 + a12 * v0, b2 += a12 * u0 + a22 * v0;
    if (beta > 0.f) {
        pull += 3 * plane + at;
        const float mu = pull[0], mv = pull[area];
        const float k = beta * pull[2 * area] * robust_slope((u - mu) * (u - mu) + (v - mv) * (v - mv));
        a11 += k, a22 += k, b1 += k * mu, b2 += k * mv;
    }
    const int west = x ? -1 : 0, east = x + 1 < width, north = y ? -pitch : 0, south = y + 1 < height ? pitch : 0;
    const float ux = flow[east] - flow[west], vx = flow[area + east] - flow[area + west];
    const float uy = flow[south] - flow[north], vy = flow[area + south] - flow[area + north];
    if (edge_aware) alpha *= stiffness[(size_t)pairs[2 * blockIdx.y] * area + at];
    system[0] = a11, system[area] = a12, system[2 * area] = a22, system[3 * area] = b1, system[4 * area] = b2;
    system[5 * area] = alpha * robust_slope(.25f * (ux * ux + vx * vx + uy * uy + vy * vy));
}
