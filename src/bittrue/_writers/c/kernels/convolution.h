#include "products.h"

/* A convolution takes four pixels at a time. Their patches are interleaved in a panel, so that one pointer reads them
   all, and each pair of filters runs over the panel with its eight sums in registers.

   With Helium, the pixels take turns by vectors. Without, they take turns by pairs of halfwords, and bytes are widened
   with 128 added, since the smallest cores load unsigned values faster. On other processors than Arm's 32-bit ones, one
   pixel follows another, which compilers can vectorize. */
#ifdef __thumb__
#define BT_SLOT_BYTES(layer) (BT_HELIUM ? 16 : 4)
#define BT_TURNS 4
#else
#define BT_SLOT_BYTES(layer) (2 * BT_PADDED(layer))
#define BT_TURNS 1
#endif
#define BT_GRANULE(layer) (BT_HELIUM ? 16 : 4 * (layer)->size) /* the bytes of a patch in one step */
#define BT_PANEL_BYTES(layer) (4 * BT_PADDED(layer) * (BT_HELIUM ? (layer)->size : 2))

BT_KERNEL void bt_stage_step(const bt_layer *layer, int8_t **panel, const int8_t **from) {
#if BT_HELIUM
    (void)layer;
    __asm__ volatile("vstrb.8 %q1, [%0], #64" : "+r"(*panel) : "w"(bt_next_vector(from)) : "memory");
#else
#if BT_DSP
    const int32_t word = bt_get_word(*from);
    bt_put_word(*panel, layer->size == 1 ? __sxtab16(0x00800080, word) : word);
    bt_put_word(*panel + 16, layer->size == 1 ? bt_add_odd_bytes(0x00800080, word) : bt_get_word(*from + 4));
#else
    BT_UNROLLED for (int32_t i = 0; i < 4; ++i) {
        const int32_t value = layer->size == 1 ? (uint8_t)(*from)[BT_ORDER(layer, i)] ^ 128 : bt_get(*from, i, 2);
        bt_put(*panel, i / 2 * 2 * BT_TURNS + i % 2, 2, value);
    }
#endif
    *panel += 8 * BT_TURNS, *from += 4 * layer->size;
#endif
}

/* Straight from the input where that has whole steps, and else by way of `patch`. */
BT_KERNEL void bt_stage(const bt_layer *layer, int8_t *panel, int8_t *patch, const int8_t *x, int32_t top,
                        int32_t left) {
    const int32_t run = BT_RUN(layer), bytes = run * layer->depth * layer->size, granule = BT_GRANULE(layer);
    const int32_t inside = bt_is_inside(layer, top, left), runs = layer->kernel_columns / run;
    if (inside && bytes % granule == 0) {
        const int8_t *corner = bt_pixel(layer, x, top, left);
        if (BT_HELIUM && runs == 1 && BT_PATCH_BYTES(layer) <= 18 * granule) {
            BT_UNROLLED for (int32_t ky = 0; ky < layer->kernel_rows; ++ky) {
                const int8_t *from = bt_pixel(layer, corner, ky * layer->dilation_y, 0);
                BT_REPEAT(bytes / granule, 16, bt_stage_step(layer, &panel, &from));
            }
            return;
        }
        BT_ROLLED for (int32_t ky = 0; ky < layer->kernel_rows; ++ky) {
            BT_ROLLED for (int32_t kx = 0; kx < runs; ++kx) {
                const int8_t *from = bt_pixel(layer, corner, ky * layer->dilation_y, kx * layer->dilation_x);
                BT_REPEAT(bytes / granule, BT_DSP ? (bytes / granule % 12 ? 8 : 12) : 2,
                          bt_stage_step(layer, &panel, &from));
            }
        }
    } else {
        const int8_t *from = patch;
        bt_gather(layer, patch, x, top, left, inside);
        BT_REPEAT(BT_PADDED(layer) * layer->size / granule, BT_DSP ? 4 : 1, bt_stage_step(layer, &panel, &from));
    }
}

#if BT_HELIUM
#define BT_PANEL_PIXEL(sum, other_sum, first)                 \
    do {                                                      \
        const int8x16_t pixel = bt_next_vector(&values);      \
        BT_DOT(sum, pixel, one, first);                       \
        BT_DOT(other_sum, pixel, other, first);               \
    } while (0)

#define BT_PANEL_STEP(first)                                                                              \
    do {                                                                                                  \
        const int8x16_t one = bt_next_weights(layer, &block), other = bt_next_weights(layer, &block);     \
        BT_PANEL_PIXEL(s0, s1, first);                                                                    \
        BT_PANEL_PIXEL(s2, s3, first);                                                                    \
        BT_PANEL_PIXEL(s4, s5, first);                                                                    \
        BT_PANEL_PIXEL(s6, s7, first);                                                                    \
    } while (0)

BT_KERNEL void bt_multiply_panel(const bt_layer *layer, int8_t *y, const int8_t *panel, const int8_t *weights,
                                 const int32_t *channels, int8_t *spare) {
    int32_t *const waiting = (int32_t *)(void *)spare, *to = waiting;
    const int32_t row = BT_SUMS(layer);
    BT_ROLLED do {
        const int8_t *values = panel, *block = weights;
        if (layer->nibbles) block = bt_next_block(layer, &weights, 2, spare + 16 * BT_SUMS(layer));
        BT_DECLARE_SUMS;
        BT_PANEL_STEP(1);
        BT_REPEAT(BT_PADDED(layer) * layer->size / 16 - 1, 8, BT_PANEL_STEP(0));
        if (!layer->nibbles) weights = block;
        to[0] = s0, to[1] = s1, to[row] = s2, to[row + 1] = s3;
        to[2 * row] = s4, to[2 * row + 1] = s5, to[3 * row] = s6, to[3 * row + 1] = s7;
        BT_PIN(to); /* or the loop takes the link register for its counter, which a sum needs */
    } while ((to += 2) < waiting + layer->filters);
    bt_finish(layer, y, waiting, channels, 4);
}

#else
/* Write one filter's four pixels, whose sums are `step` apart. */
BT_KERNEL void bt_put_four(const bt_layer *layer, int8_t *y, const int32_t *sums, int32_t step, const int32_t *entry) {
    const int32_t doubled = bt_doubled(layer, entry), shift = bt_shift(layer, entry);
    BT_UNROLLED for (int32_t pixel = 0; pixel < 4; ++pixel) {
        bt_put(y, pixel * layer->out_channels, layer->size, bt_requantize(layer, sums[pixel * step], doubled, shift));
    }
}

#if BT_DSP
/* The loop over the panel needs all fourteen registers, and compilers do not find that allocation. It saves r7 and r9,
   which a build may reserve, and counts its rounds on the stack. A round has `unroll` steps; the first skips some. */
#define BT_PANEL_STEP(n, widen)                                                                     \
    ".if %c[skipped] == " #n "\n2:\n.endif\n.if %c[unroll] > " #n "\n"                              \
    "ldr r5, [r3], #4\n ldrd r7, r9, [r1], #8\n sxtb16 r11, r5\n" widen                             \
    "smlad r0, r7, r11, r0\n smlad r2, r7, r5, r2\n smlad r4, r9, r11, r4\n smlad r6, r9, r5, r6\n" \
    "ldrd r7, r9, [r1], #8\n"                                                                       \
    "smlad r8, r7, r11, r8\n smlad r10, r7, r5, r10\n smlad r12, r9, r11, r12\n smlad lr, r9, r5, lr\n.endif\n"
#define BT_SIX_STEPS(a, b, c, d, e, f, widen)                                    \
    BT_PANEL_STEP(a, widen) BT_PANEL_STEP(b, widen) BT_PANEL_STEP(c, widen)      \
    BT_PANEL_STEP(d, widen) BT_PANEL_STEP(e, widen) BT_PANEL_STEP(f, widen)
#define BT_PANEL_LOOP(widen)                                                                                   \
    __asm__ volatile("push {r5, r7, r9}\n.if %c[skipped]\n b 2f\n.endif\n1:\n"                                 \
                     BT_SIX_STEPS(0, 1, 2, 3, 4, 5, widen) BT_SIX_STEPS(6, 7, 8, 9, 10, 11, widen)             \
                     BT_SIX_STEPS(12, 13, 14, 15, 16, 17, widen)                                               \
                     ".if %c[loops]\n ldr r5, [sp]\n subs r5, #1\n str r5, [sp]\n bne 1b\n.endif\n"            \
                     "pop {r5, r7, r9}"                                                                        \
                     : "+r"(s0), "+r"(s1), "+r"(s2), "+r"(s3), "+r"(s4), "+r"(s5), "+r"(s6), "+r"(s7),         \
                       "+r"(values), "+r"(block), "+r"(count)                                                  \
                     : [unroll] "i"(__builtin_constant_p(skipped) ? unroll : 1),                               \
                       [skipped] "i"(__builtin_constant_p(skipped) ? skipped : 0),                             \
                       [loops] "i"(__builtin_constant_p(skipped) ? rounds > 1 : 1)                             \
                     : "r11", "cc", "memory")

BT_KERNEL void bt_multiply_pair(const bt_layer *layer, int8_t *y, const int8_t *panel, const int8_t *weights,
                                const int32_t *entry, int32_t both) {
    const int32_t steps = BT_PADDED(layer) / 2, bias = entry[0], other_bias = bt_second_bias(layer, entry);
    const int32_t rounds = (steps + 17) / 18, unroll = (steps + rounds - 1) / rounds, skipped = unroll * rounds - steps;
    const int32_t paired = layer->paired;
    register int32_t count __asm__("r5") = __builtin_constant_p(skipped) ? rounds : steps;
    register const int8_t *values __asm__("r1") = panel, *block __asm__("r3") = weights;
    BT_DECLARE_SUMS;
    s0 = s2 = s4 = s6 = bias, s1 = s3 = s5 = s7 = other_bias;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverlength-strings"
    if (paired) {
        BT_PANEL_LOOP("");
    } else {
        BT_PANEL_LOOP("sxtb16 r5, r5, ror #8\n");
    }
#pragma GCC diagnostic pop
    int32_t sums[8] = {s0, s1, s2, s3, s4, s5, s6, s7};
    BT_UNROLLED for (int32_t i = 0; i < 8; i += 2) sums[i + 1] = bt_second_sum(layer, sums[i], sums[i + 1]);
    bt_put_four(layer, y, sums, 2, entry);
    if (both) bt_put_four(layer, y + layer->size, sums + 1, 2, entry + BT_ENTRY(layer));
}
#elif BT_TURNS == 1
BT_KERNEL void bt_multiply_pair(const bt_layer *layer, int8_t *y, const int8_t *panel, const int8_t *weights,
                                const int32_t *entry, int32_t both) {
    const int32_t depth = BT_PADDED(layer), bias = entry[0], other_bias = entry[BT_ENTRY(layer)];
    int32_t s0 = 0, s1 = 0, s2 = 0, s3 = 0, s4 = 0, s5 = 0, s6 = 0, s7 = 0;
    const int16_t *values = (const int16_t *)(const void *)panel;
    for (int32_t i = 0; i < depth; ++i) {
        const int16_t one = weights[2 * i], other = (int16_t)bt_weight(layer, weights + 2 * i, 1);
        s0 += values[i] * one, s1 += values[i] * other;
        s2 += values[depth + i] * one, s3 += values[depth + i] * other;
        s4 += values[2 * depth + i] * one, s5 += values[2 * depth + i] * other;
        s6 += values[3 * depth + i] * one, s7 += values[3 * depth + i] * other;
    }
    const int32_t first[4] = {s0 + bias, s2 + bias, s4 + bias, s6 + bias};
    const int32_t second[4] = {s1 + other_bias, s3 + other_bias, s5 + other_bias, s7 + other_bias};
    bt_put_four(layer, y, first, 1, entry);
    if (both) bt_put_four(layer, y + layer->size, second, 1, entry + BT_ENTRY(layer));
}
#else
/* Of value `i` of a step. */
BT_KERNEL int32_t bt_product(const bt_layer *layer, const int8_t *panel, int32_t i, int32_t pixel, int32_t weight) {
    const int32_t value = bt_get(panel, i / 2 * 8 + i % 2 + 2 * pixel, 2);
    return (layer->size == 1 ? (uint16_t)value : value) * weight;
}

BT_KERNEL void bt_multiply_filter(const bt_layer *layer, int8_t *y, const int8_t *panel, const int8_t *weights,
                                  const int32_t *entry, int32_t second) {
    const int8_t *const end = weights + 2 * BT_PADDED(layer);
    BT_DECLARE_FOUR_SUMS;
    s0 = s1 = s2 = s3 = entry[0];
    BT_ROLLED do {
        BT_UNROLLED for (int32_t i = 0; i < 4; ++i) {
            const int32_t weight = bt_weight(layer, weights + 2 * i, second);
            BT_ADD(s0, bt_product(layer, panel, i, 0, weight));
            BT_ADD(s1, bt_product(layer, panel, i, 1, weight));
            BT_ADD(s2, bt_product(layer, panel, i, 2, weight));
            BT_ADD(s3, bt_product(layer, panel, i, 3, weight));
        }
        weights += 8, panel += 32;
        BT_PIN(panel);
        BT_PIN(weights);
    } while (weights != end);
    const int32_t sums[4] = {s0, s1, s2, s3};
    bt_put_four(layer, y, sums, 1, entry);
}

BT_KERNEL void bt_multiply_pair(const bt_layer *layer, int8_t *y, const int8_t *panel, const int8_t *weights,
                                const int32_t *entry, int32_t both) {
    bt_multiply_filter(layer, y, panel, weights, entry, 0);
    if (both) bt_multiply_filter(layer, y + layer->size, panel, weights, entry + BT_ENTRY(layer), 1);
}
#endif

BT_KERNEL void bt_multiply_panel(const bt_layer *layer, int8_t *y, const int8_t *panel, const int8_t *weights,
                                 const int32_t *channels, int8_t *spare) {
    BT_ROLLED for (int32_t f = 0; f < layer->filters; f += 2, channels += 2 * BT_ENTRY(layer)) {
        const int32_t both = layer->filters % 2 == 0 || f + 1 < layer->filters;
        bt_multiply_pair(layer, y + f * layer->size, panel, bt_next_block(layer, &weights, 2, spare), channels, both);
    }
}
#endif

/* One group of one image, of at least four output pixels. The last four are taken again if fewer remain. */
BT_KERNEL void bt_convolution(const bt_layer *layer, const int8_t *x, int8_t *y, const int8_t *weights,
                              const int32_t *channels, int8_t *scratch) {
    const int32_t last = layer->out_rows * layer->out_columns - 4;
    int8_t *const spare = scratch + BT_PANEL_BYTES(layer);
    int32_t top = -layer->pad_top, left = -layer->pad_left;
    BT_ROLLED for (int32_t pixel = 0; pixel < last + 4; pixel += 4) {
        if (last % 4 && pixel > last) {
            pixel = last;
            top = last / layer->out_columns * layer->stride_y - layer->pad_top;
            left = last % layer->out_columns * layer->stride_x - layer->pad_left;
        }
        BT_ROLLED for (int32_t slot = 0; slot < 4; ++slot) {
            bt_stage(layer, scratch + slot * BT_SLOT_BYTES(layer), spare, x, top, left);
            left += layer->stride_x;
            if (layer->out_rows > 1 && left == layer->out_columns * layer->stride_x - layer->pad_left) {
                left = -layer->pad_left, top += layer->stride_y;
            }
        }
        bt_multiply_panel(layer, y + pixel * layer->out_channels * layer->size, scratch, weights, channels, spare);
    }
}
