#include "products.h"

/* A fully connected layer, or a convolution of few pixels: one patch at a time, against `block` filters at once. */

#if BT_HELIUM
#define BT_DENSE_PAIR(at, sum, other_sum, first)                                                          \
    if (at < filters) {                                                                                   \
        const int8x16_t one = bt_next_weights(layer, &weights), other = bt_next_weights(layer, &weights); \
        BT_DOT(sum, values, one, first);                                                                  \
        BT_DOT(other_sum, values, other, first);                                                          \
    }

#define BT_DENSE_STEP(vector, first)          \
    do {                                      \
        const int8x16_t values = vector;      \
        BT_DENSE_PAIR(0, s0, s1, first)       \
        BT_DENSE_PAIR(2, s2, s3, first)       \
        BT_DENSE_PAIR(4, s4, s5, first)       \
        BT_DENSE_PAIR(6, s6, s7, first)       \
    } while (0)

BT_KERNEL void bt_dense_block(const bt_layer *layer, int32_t *to, const int8_t *x, const int8_t *weights,
                              int32_t filters) {
    const int32_t steps = BT_PATCH_BYTES(layer) / 16, rest = BT_PATCH_BYTES(layer) % 16;
    BT_DECLARE_SUMS;
    BT_DENSE_STEP(steps ? bt_next_vector(&x) : vldrbq_z_s8(x, bt_first_bytes(rest)), 1);
    if (steps) BT_REPEAT(steps - 1, 4, BT_DENSE_STEP(bt_next_vector(&x), 0));
    if (steps && rest) BT_DENSE_STEP(vldrbq_z_s8(x, bt_first_bytes(rest)), 0);
    to[0] = s0, to[1] = s1;
    BT_FENCE(); /* or GCC makes vectors of the sums, by way of the stack */
    if (filters > 2) to[2] = s2, to[3] = s3;
    BT_FENCE();
    if (filters > 4) to[4] = s4, to[5] = s5;
    BT_FENCE();
    if (filters > 6) to[6] = s6, to[7] = s7;
}

BT_KERNEL void bt_dense_pixel(const bt_layer *layer, int8_t *y, const int8_t *x, const int8_t *weights,
                              const int32_t *channels, int8_t *spare) {
    const int32_t filters = BT_ROUND_UP(layer->filters, 2), block = layer->block, rest = filters % block;
    int32_t *const waiting = (int32_t *)(void *)spare;
    spare += 4 * BT_SUMS(layer);
    BT_ROLLED for (int32_t f = 0; f < filters - rest; f += block) {
        bt_dense_block(layer, waiting + f, x, bt_next_block(layer, &weights, block, spare), block);
    }
    if (rest) bt_dense_block(layer, waiting + filters - rest, x, bt_next_block(layer, &weights, rest, spare), rest);
    bt_finish(layer, y, waiting, channels, 1);
}

/* The sums of an even number of filters, up to 8, whose biases follow each other. */
BT_KERNEL void bt_dense_sums(const bt_layer *layer, int32_t *sums, const int8_t *x, const int8_t *weights,
                             const int32_t *biases, int32_t filters) {
    bt_dense_block(layer, sums, x, weights, filters);
    BT_UNROLLED for (int32_t f = 0; f < filters; ++f) sums[f] += biases[f];
}

#else
#if BT_DSP
#define BT_DENSE_PAIR(at, sum, other_sum)                            \
    if (at < filters) {                                              \
        int32_t one, other;                                          \
        BT_NEXT_WORDS(one, other, block);                            \
        BT_DOT(other_sum, first, bt_second_weights(layer, one));     \
        BT_DOT(sum, first, __sxtb16(one));                           \
        BT_DOT(other_sum, second, bt_second_weights(layer, other));  \
        BT_DOT(sum, second, __sxtb16(other));                        \
    }

#define BT_DENSE_STEP()                                                                         \
    do {                                                                                        \
        const int32_t word = bt_get_word(x), first = layer->size == 1 ? __sxtb16(word) : word;  \
        const int32_t second = layer->size == 1 ? bt_odd_bytes(word) : bt_get_word(x + 4);      \
        BT_DENSE_PAIR(0, s0, s1)                                                                \
        BT_DENSE_PAIR(2, s2, s3)                                                                \
        BT_DENSE_PAIR(4, s4, s5)                                                                \
        BT_DENSE_PAIR(6, s6, s7)                                                                \
        x += 4 * layer->size;                                                                   \
    } while (0)

BT_KERNEL void bt_dense_sums(const bt_layer *layer, int32_t *sums, const int8_t *x, const int8_t *weights,
                             const int32_t *channels, int32_t filters) {
    const int32_t values = BT_PATCH_BYTES(layer) / layer->size;
    int16_t rest[4] = {0, 0, 0, 0}; /* a copy, so as not to read past the input */
    bt_copy((int8_t *)rest, x + (values - values % 4) * layer->size, values % 4 * layer->size);
    BT_UNROLLED for (int32_t f = 0; f < 8; f += 2) {
        sums[f] = f < filters ? channels[f * BT_ENTRY(layer)] : 0;
        sums[f + 1] = f < filters ? bt_second_bias(layer, channels + f * BT_ENTRY(layer)) : 0;
    }
    register const int8_t *block __asm__("r3") = weights;
    BT_DECLARE_SUMS;
    s0 = sums[0], s1 = sums[1], s2 = sums[2], s3 = sums[3], s4 = sums[4], s5 = sums[5], s6 = sums[6], s7 = sums[7];
    BT_REPEAT(values / 4, values * layer->filters < 4096 ? 1 : 4, BT_DENSE_STEP());
    x = (const int8_t *)rest;
    if (values % 4) BT_DENSE_STEP();
    sums[0] = s0, sums[1] = s1, sums[2] = s2, sums[3] = s3, sums[4] = s4, sums[5] = s5, sums[6] = s6, sums[7] = s7;
    BT_UNROLLED for (int32_t f = 0; f < filters; f += 2) sums[f + 1] = bt_second_sum(layer, sums[f], sums[f + 1]);
}
#else
/* Four filters, or two, over `count` values of a step. */
BT_KERNEL void bt_dense_step(const bt_layer *layer, int32_t *sums, const int8_t *x, const int8_t *weights,
                             int32_t filters, int32_t count) {
    BT_UNROLLED for (int32_t i = 0; i < count; ++i) {
        const int32_t value = bt_get(x, i, layer->size);
        BT_UNROLLED for (int32_t f = 0; f < filters; ++f) {
            sums[f] += value * bt_weight(layer, weights + f / 2 * 8 + 2 * BT_ORDER(layer, i), f % 2);
            BT_PIN(sums[f]);
            BT_FENCE();
        }
    }
}

BT_KERNEL void bt_dense_sums(const bt_layer *layer, int32_t *sums, const int8_t *x, const int8_t *weights,
                             const int32_t *channels, int32_t filters) {
    const int32_t values = BT_PATCH_BYTES(layer) / layer->size;
    BT_UNROLLED for (int32_t f = 0; f < filters; f += 4) {
        const int32_t some = BT_MIN(filters - f, 4);
        const int8_t *from = x, *step = weights + 4 * f;
        BT_UNROLLED for (int32_t i = 0; i < some; ++i) sums[f + i] = channels[(f + i) * BT_ENTRY(layer)];
        BT_ROLLED for (int32_t left = values / 4; left; --left, from += 4 * layer->size, step += 4 * filters) {
            bt_dense_step(layer, sums + f, from, step, some, 4);
        }
        bt_dense_step(layer, sums + f, from, step, some, values % 4);
    }
}
#endif

BT_KERNEL void bt_dense_block(const bt_layer *layer, int8_t *y, const int8_t *x, const int8_t *weights,
                              const int32_t *channels, int32_t count) {
    int32_t sums[8];
    bt_dense_sums(layer, sums, x, weights, channels, BT_ROUND_UP(count, 2));
    BT_UNROLLED for (int32_t f = 0; f < count; ++f, channels += BT_ENTRY(layer)) {
        bt_put(y, f, layer->size, bt_requantize(layer, sums[f], bt_doubled(layer, channels), bt_shift(layer, channels)));
    }
}

BT_KERNEL void bt_dense_pixel(const bt_layer *layer, int8_t *y, const int8_t *x, const int8_t *weights,
                              const int32_t *channels, int8_t *spare) {
    const int32_t block = layer->block, rest = layer->filters % block;
    BT_ROLLED for (int32_t left = layer->filters / block; left; --left) {
        bt_dense_block(layer, y, x, bt_next_block(layer, &weights, block, spare), channels, block);
        y += block * layer->size, channels += block * BT_ENTRY(layer);
    }
    if (rest) bt_dense_block(layer, y, x, bt_next_block(layer, &weights, BT_ROUND_UP(rest, 2), spare), channels, rest);
}
#endif

/* A patch is read where it lies unless it is `scattered`, and has to be gathered at the start of the scratch memory. */
BT_KERNEL void bt_dense(const bt_layer *layer, const int8_t *x, int8_t *y, const int8_t *weights,
                        const int32_t *channels, int8_t *scratch, int32_t scattered) {
    int8_t *const spare = scattered ? scratch + BT_ROUND_UP(BT_PATCH_BYTES(layer), 8) : scratch;
    BT_ROLLED for (int32_t row = 0; row < layer->out_rows; ++row) {
        BT_ROLLED for (int32_t column = 0; column < layer->out_columns; ++column) {
            const int32_t top = row * layer->stride_y - layer->pad_top;
            const int32_t left = column * layer->stride_x - layer->pad_left;
            if (scattered) bt_gather(layer, scratch, x, top, left, 0);
            bt_dense_pixel(layer, y, scattered ? scratch : bt_pixel(layer, x, top, left), weights, channels, spare);
            y += layer->out_channels * layer->size;
        }
    }
}
