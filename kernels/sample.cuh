// Sampling float32 images between pixels. Positions count from the first pixel's centre.

constexpr int BORDER = 4;  // replicated pixels around each pyramid image; devices/level.py has the same constant

// Pixel (0, 0) of a slot of images: (slots, height + 2 BORDER, width + 2 BORDER).
__device__ __forceinline__ const float* first_pixel(const float* images, int slot, int width, int height) {
    const int pitch = width + 2 * BORDER;
    return images + (size_t)slot * pitch * (height + 2 * BORDER) + BORDER * (pitch + 1);
}

// The two pixels around a position >= 0 on one axis, and the second one's weight. The far edge is replicated.
struct Between {
    int first, second;
    float weight;
    __device__ __forceinline__ Between(float position, int size)
        : first(min((int)position, size - 1)), second(min(first + 1, size - 1)), weight(position - first) {}
};

__device__ __forceinline__ float bilinear(const float* __restrict__ image, int pitch, Between x, Between y) {
    const int upper = y.first * pitch, lower = y.second * pitch;
    const float a = image[upper + x.first], b = image[upper + x.second];
    const float left = fmaf(y.weight, image[lower + x.first] - a, a), right = fmaf(y.weight, image[lower + x.second] - b, b);
    return fmaf(x.weight, right - left, left);
}

// Catmull-Rom weights of the four pixels around a position. Returns the second of them.
__device__ __forceinline__ int cubic_weights(float position, int size, float (&w)[4]) {
    position = fminf(fmaxf(position, -1.f), (float)size);
    const float below = floorf(position), t = position - below;
    w[0] = t * fmaf(t, fmaf(t, -.5f, 1.f), -.5f);
    w[1] = fmaf(t * t, fmaf(t, 1.5f, -2.5f), 1.f);
    w[2] = t * fmaf(t, fmaf(t, -1.5f, 2.f), .5f);
    w[3] = t * t * fmaf(t, .5f, -.5f);
    return (int)below;
}

// Moves the weights of taps outside the image to the edge pixel, whose gradient they must see.
__device__ __forceinline__ void fold_at_edges(int base, int size, float (&w)[4]) {
    if (base < 1) w[1] += w[0], w[0] = 0.f;
    if (base < 0) w[2] += w[1], w[1] = 0.f;
    if (base >= size - 2) w[2] += w[3], w[3] = 0.f;
    if (base >= size - 1) w[1] += w[2], w[2] = 0.f;
    if (base >= size) w[0] += w[1], w[1] = 0.f;
}

__device__ __forceinline__ float weigh(const float (&w)[4], float a, float b, float c, float d) {
    return fmaf(w[3], d, fmaf(w[2], c, fmaf(w[1], b, w[0] * a)));
}

// The bicubic sample of a bordered image and of its central differences: (value, d/dx, d/dy).
// Interpolating differences equals differencing interpolated values, so 32 taps of the image serve all three.
// `image` points at pixel (0, 0).
__device__ __forceinline__ float3 bicubic_with_gradient(const float* __restrict__ image, int width, int height, float x, float y) {
    float wx[4], wy[4], smooth[6], slope[4];
    const int pitch = width + 2 * BORDER;
    const int column = cubic_weights(x, width, wx), row = cubic_weights(y, height, wy);
    const float* rows[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) rows[i] = image + ((row + i - 2) * pitch + column) - 2;
    if ((unsigned)(column - 1) >= (unsigned)(width - 3) || (unsigned)(row - 1) >= (unsigned)(height - 3))
        fold_at_edges(column, width, wx), fold_at_edges(row, height, wy);
#pragma unroll
    for (int j = 0; j < 6; ++j) {
        const float a = rows[1][j], b = rows[2][j], c = rows[3][j], d = rows[4][j];
        smooth[j] = weigh(wy, a, b, c, d);
        if (j > 0 && j < 5) slope[j - 1] = weigh(wy, b - rows[0][j], c - a, d - b, rows[5][j] - c);
    }
    return make_float3(
        weigh(wx, smooth[1], smooth[2], smooth[3], smooth[4]),
        .5f * weigh(wx, smooth[2] - smooth[0], smooth[3] - smooth[1], smooth[4] - smooth[2], smooth[5] - smooth[3]),
        .5f * weigh(wx, slope[0], slope[1], slope[2], slope[3]));
}
