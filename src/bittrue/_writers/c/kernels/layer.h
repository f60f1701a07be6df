#include "copy.h"

/* All that is known of a convolution or a fully connected layer, but for its two tables.

   `weights` is in the order in which the kernel reads it. `channels` has each filter's bias, with the input's zero
   point folded in, and if `per_channel` also its multiplier and shift. With Helium, eight filters share an entry: the
   biases of the even ones and of the odd ones, the even ones' multipliers and shifts, and then the odd ones'. */
typedef struct {
    int32_t size; /* of a value, in bytes */
    int32_t rows, columns, in_channels, in_zero_point;
    int32_t out_rows, out_columns, out_channels, out_zero_point;
    int32_t depth, filters; /* the input and output channels of one group */
    int32_t kernel_rows, kernel_columns, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
    int32_t block;       /* filters at once in bt_dense, and pixels at once in bt_depthwise */
    int32_t nibbles;     /* whether the weights are packed two to a byte */
    int32_t paired;      /* whether a halfword of weights is exactly 256 times the second plus the first */
    int32_t twice, away; /* whether the product is rounded too, and whether negative ties are rounded down */
    int32_t per_channel, multiplier, shift, low, high;
} bt_layer;

/* The number of values in `channels` for each filter. */
#define BT_ENTRY(layer) ((layer)->per_channel ? 3 : 1)

/* x * multiplier / 2**31, rounded half up or down. The multiplier is in [2**30, 2**31), and comes doubled. */
BT_KERNEL int32_t bt_high_product(int32_t x, int32_t doubled, int32_t rounded) {
#if BT_DSP
    int32_t product; /* as a signed word, `doubled` lacks 2**32, which adding x makes up for */
    if (rounded) {
        __asm__("smmlar %0, %1, %2, %1" : "=r"(product) : "r"(x), "r"(doubled));
    } else {
        __asm__("smmla %0, %1, %2, %1" : "=r"(product) : "r"(x), "r"(doubled));
    }
    return product;
#elif defined(__thumb__) && !defined(__thumb2__)
    /* In halves, since these cores have no long multiplication. */
    const uint32_t x_low = (uint16_t)x, low = (uint16_t)doubled, high = (uint32_t)doubled >> 16;
    const int32_t middle = (x >> 16) * (int32_t)low + (int32_t)(x_low * low >> 16);
    const uint32_t carried = x_low * high + (uint16_t)middle;
    return (x >> 16) * (int32_t)high + (middle >> 16) + (int32_t)(((carried >> 15) + (uint32_t)rounded) >> 1);
#else
    return x + (int32_t)(((int64_t)x * doubled + ((int64_t)rounded << 31)) >> 32);
#endif
}

/* From a sum to the output's code. The shift comes less one, which leaves the bit that rounds. */
BT_KERNEL int32_t bt_requantize(const bt_layer *layer, int32_t sum, int32_t doubled, int32_t shift) {
    const int32_t product = bt_high_product(sum, doubled, layer->twice) + (layer->away ? sum >> 31 : 0);
    return bt_clamp(((product >> shift) + 2 * layer->out_zero_point + 1) >> 1, layer->low, layer->high);
}

BT_KERNEL int32_t bt_doubled(const bt_layer *layer, const int32_t *entry) {
    return layer->per_channel ? entry[1] : layer->multiplier - INT32_MAX - 1 + layer->multiplier - INT32_MAX - 1;
}

BT_KERNEL int32_t bt_shift(const bt_layer *layer, const int32_t *entry) {
    return layer->per_channel ? entry[2] : layer->shift - 1;
}

#if BT_HELIUM
BT_KERNEL int32x4_t bt_next_four(const int32_t **entry) {
    int32x4_t vector;
    __asm__ volatile("vldrw.32 %q0, [%1], #16" : "=w"(vector), "+r"(*entry) : : "memory");
    return vector;
}

/* Of four filters. */
typedef struct {
    int32x4_t multiplier, shift;
} bt_factors;

BT_KERNEL bt_factors bt_next_factors(const bt_layer *layer, const int32_t **entry) {
    bt_factors factors;
    factors.multiplier = layer->per_channel ? bt_next_four(entry) : vdupq_n_s32(layer->multiplier);
    factors.shift = layer->per_channel ? bt_next_four(entry) : vdupq_n_s32(-layer->shift);
    return factors;
}

BT_KERNEL int32x4_t bt_rescale(const bt_layer *layer, int32x4_t sums, bt_factors factors) {
    if (layer->twice) {
        BT_IN_PLACE("vqrdmulh.s32 %q0, %q0, %q1", sums, factors.multiplier);
    } else {
        BT_IN_PLACE("vqdmulh.s32 %q0, %q0, %q1", sums, factors.multiplier);
    }
    /* This takes 1 from the negative ones. */
    if (layer->away) __asm__ volatile("vqdmlah.s32 %q0, %q0, %1" : "+w"(sums) : "r"(1));
    BT_IN_PLACE("vrshl.s32 %q0, %q0, %q1", sums, factors.shift);
    return sums;
}

/* Write the first `count` of eight rescaled channels. */
BT_KERNEL void bt_put_eight(const bt_layer *layer, int8_t *y, int32x4_t even, int32x4_t odd, int32_t count) {
    const mve_pred16_t some = bt_first_bytes(2 * count);
    const int32_t most = layer->size == 1 ? 127 : 32767;
    __asm__ volatile("vqmovnb.s32 %q0, %q0" : "+w"(even));
    BT_IN_PLACE("vqmovnt.s32 %q0, %q1", even, odd);
    int16x8_t codes = vreinterpretq_s16_s32(even);
    if (layer->out_zero_point) codes = vqaddq_n_s16(codes, (int16_t)layer->out_zero_point);
    if (layer->low > -most - 1) codes = vmaxq_s16(codes, vdupq_n_s16((int16_t)layer->low));
    if (layer->high < most) codes = vminq_s16(codes, vdupq_n_s16((int16_t)layer->high));
    if (layer->size == 1) {
        __asm__ volatile("vqmovnb.s16 %q0, %q0" : "+w"(codes));
        count == 8 ? vstrbq_s16(y, codes) : vstrbq_p_s16(y, codes, some);
    } else {
        count == 8 ? vstrhq_s16((int16_t *)(void *)y, codes) : vstrhq_p_s16((int16_t *)(void *)y, codes, some);
    }
}
#endif
