#include "layer.h"

/* A depthwise convolution copies the rows that one output row reads into a band that has the padding. So no tap needs
   a test, and the output can take the input's place. With several filters to a channel, the band repeats it. */
#define BT_TAPS(layer) ((layer)->kernel_rows * (layer)->kernel_columns)
#define BT_BAND_COLUMNS(layer) \
    (((layer)->out_columns - 1) * (layer)->stride_x + ((layer)->kernel_columns - 1) * (layer)->dilation_x + 1)

/* Of a tap from the first, in values. */
BT_KERNEL int32_t bt_tap_offset(const bt_layer *layer, int32_t tap) {
    const int32_t ky = tap / layer->kernel_columns, kx = tap % layer->kernel_columns;
    return (ky * BT_BAND_COLUMNS(layer) + kx * layer->dilation_x) * layer->out_channels;
}

#if BT_HELIUM
/* Two products of bytes fit in an unsigned halfword once this is added. The bias takes it away again. */
#define BT_PAIR_OFFSET 32512

/* Eight bytes of the band as halfwords. One pointer serves a row of the kernel, if that is in a load's reach. */
BT_KERNEL int16x8_t bt_band_bytes(const bt_layer *layer, const int8_t *band, int32_t tap) {
    const int32_t middle = tap - tap % layer->kernel_columns + layer->kernel_columns / 2;
    const int32_t offset = bt_tap_offset(layer, tap) - bt_tap_offset(layer, middle);
    int16x8_t values;
    if (__builtin_constant_p(offset) && offset > -128 && offset < 128) {
        __asm__ volatile("vldrb.s16 %q0, [%1, %2]"
                         : "=w"(values) : "l"(band + bt_tap_offset(layer, middle)), "i"(offset) : "memory");
    } else {
        __asm__ volatile("vldrb.s16 %q0, [%1]" : "=w"(values) : "l"(band + bt_tap_offset(layer, tap)) : "memory");
    }
    return values;
}

/* Add `count` taps, one or two, to the sums of eight channels. With bytes, `even` holds 65536 times `odd` besides. */
BT_KERNEL void bt_add_taps(const bt_layer *layer, int32x4_t *even, int32x4_t *odd, const int8_t *band,
                           const int8_t **weights, int32_t tap, int32_t count) {
    if (layer->size == 1) {
        const int16x8_t first = bt_next_widened(weights);
        uint16x8_t pair = vreinterpretq_u16_s16(vmlasq_n_s16(bt_band_bytes(layer, band, tap), first, BT_PAIR_OFFSET));
        if (count == 2) {
            const int16x8_t second = bt_next_widened(weights);
            pair = vaddq_u16(pair, vreinterpretq_u16_s16(vmulq_s16(bt_band_bytes(layer, band, tap + 1), second)));
        }
        BT_IN_PLACE("vadd.i32 %q0, %q0, %q1", *even, pair);
        BT_IN_PLACE("vadd.i32 %q0, %q0, %q1", *odd, vshrq_n_u32(vreinterpretq_u32_u16(pair), 16));
        return;
    }
    BT_UNROLLED for (int32_t i = tap; i < tap + count; ++i) {
        const int16x8_t factors = bt_next_widened(weights);
        const int16x8_t values = vldrhq_s16((const int16_t *)(const void *)band + bt_tap_offset(layer, i));
        BT_IN_PLACE("vadd.i32 %q0, %q0, %q1", *even, vmullbq_int_s16(values, factors));
        BT_IN_PLACE("vadd.i32 %q0, %q0, %q1", *odd, vmulltq_int_s16(values, factors));
    }
}

BT_KERNEL void bt_depthwise_eight(const bt_layer *layer, int8_t *y, const int8_t *band, const int8_t **weights,
                                  const int32_t **entry, int32_t count) {
    const int32_t taps = BT_TAPS(layer);
    int32x4_t even = bt_next_four(entry), odd = bt_next_four(entry);
    BT_PIN(band); /* or the compiler keeps a pointer for each tap */
    BT_UNROLLED for (int32_t tap = 0; tap < taps - 1; tap += 2) bt_add_taps(layer, &even, &odd, band, weights, tap, 2);
    if (taps % 2) bt_add_taps(layer, &even, &odd, band, weights, taps - 1, 1);
    if (layer->size == 1) even = vmlaq_n_s32(even, odd, -65536);
    even = bt_rescale(layer, even, bt_next_factors(layer, entry));
    odd = bt_rescale(layer, odd, bt_next_factors(layer, entry));
    bt_put_eight(layer, y, even, odd, count);
}

BT_KERNEL void bt_depthwise_row(const bt_layer *layer, int8_t *y, const int8_t *band, const int8_t *weights,
                                const int32_t *channels) {
    const int32_t pixel = layer->out_channels * layer->size, rest = layer->out_channels % 8;
    BT_ROLLED for (int32_t column = 0; column < layer->out_columns; ++column) {
        const int8_t *from = band + column * layer->stride_x * pixel, *taps = weights;
        const int32_t *entry = channels;
        BT_ROLLED for (int32_t left = layer->out_channels / 8; left; --left) {
            bt_depthwise_eight(layer, y, from, &taps, &entry, 8);
            y += 8 * layer->size, from += 8 * layer->size;
        }
        if (rest) bt_depthwise_eight(layer, y, from, &taps, &entry, rest);
        y += rest * layer->size;
    }
}

#else
/* Add one row of the kernel to the sums of `block` pixels of a channel. */
BT_KERNEL void bt_add_row(const bt_layer *layer, int32_t *sums, const int8_t *band, const int8_t *weights) {
    const int32_t width = layer->kernel_columns, reach = (layer->block - 1) * layer->stride_x + width;
    if (layer->dilation_x == 1 && width <= 5 && reach <= 16) { /* each value is loaded once */
        int32_t factors[5];
        BT_UNROLLED for (int32_t kx = 0; kx < width; ++kx) factors[kx] = weights[kx];
        BT_UNROLLED for (int32_t column = 0; column < reach; ++column) {
            const int32_t value = bt_get(band, column * layer->out_channels, layer->size);
            BT_UNROLLED for (int32_t pixel = 0; pixel < layer->block; ++pixel) {
                const int32_t kx = column - pixel * layer->stride_x;
                if (kx < 0 || kx >= width) continue;
                sums[pixel] += value * factors[kx];
                BT_PIN(sums[pixel]);
            }
            BT_FENCE();
        }
        return;
    }
    BT_ROLLED for (int32_t kx = 0; kx < width; ++kx) {
        BT_UNROLLED for (int32_t pixel = 0; pixel < layer->block; ++pixel) {
            const int32_t column = pixel * layer->stride_x + kx * layer->dilation_x;
            sums[pixel] += bt_get(band, column * layer->out_channels, layer->size) * weights[kx];
        }
    }
}

/* The last pixels are taken again if fewer than a block remain. */
BT_KERNEL void bt_depthwise_row(const bt_layer *layer, int8_t *y, const int8_t *band, const int8_t *weights,
                                const int32_t *channels) {
    const int32_t pixel = layer->out_channels * layer->size, band_row = BT_BAND_COLUMNS(layer) * pixel;
    BT_ROLLED for (int32_t next = 0; next < layer->out_columns; next += layer->block) {
        const int32_t column = BT_MIN(next, layer->out_columns - layer->block);
        const int8_t *from = band + column * layer->stride_x * pixel, *taps = weights;
        const int32_t *entry = channels;
        int8_t *to = y + column * pixel;
        BT_ROLLED for (const int8_t *end = to + pixel; to != end; to += layer->size, from += layer->size) {
            int32_t sums[8];
            BT_UNROLLED for (int32_t i = 0; i < layer->block; ++i) sums[i] = entry[0];
            int32_t ky = 0;
            BT_REPEAT(layer->kernel_rows, layer->kernel_columns > 3 ? 1 : 3,
                      (bt_add_row(layer, sums, from + ky * band_row, taps + ky * layer->kernel_columns), ++ky));
            const int32_t doubled = bt_doubled(layer, entry), shift = bt_shift(layer, entry);
            BT_UNROLLED for (int32_t i = 0; i < layer->block; ++i) {
                bt_put(to, i * layer->out_channels, layer->size, bt_requantize(layer, sums[i], doubled, shift));
            }
            taps += BT_TAPS(layer), entry += BT_ENTRY(layer);
            BT_PIN(from);
            BT_PIN(to);
        }
    }
}
#endif

/* One image. With Helium, the band is read up to 16 bytes past its end. */
BT_KERNEL void bt_depthwise(const bt_layer *layer, const int8_t *x, int8_t *y, const int8_t *weights,
                            const int32_t *channels, int8_t *band) {
    const int32_t pixel = layer->out_channels * layer->size, band_row = BT_BAND_COLUMNS(layer) * pixel;
    const int32_t copied = BT_MIN(layer->columns, BT_BAND_COLUMNS(layer) - layer->pad_left) * pixel;
    const int32_t copies = layer->out_channels / layer->in_channels;
    if (copied < band_row) bt_fill(band, layer->in_zero_point, layer->kernel_rows * band_row);
    BT_ROLLED for (int32_t row = 0; row < layer->out_rows; ++row) {
        BT_ROLLED for (int32_t ky = 0; ky < layer->kernel_rows; ++ky) {
            const int32_t source = row * layer->stride_y + ky * layer->dilation_y - layer->pad_top;
            int8_t *to = band + ky * band_row + layer->pad_left * pixel;
            if (source < 0 || source >= layer->rows) {
                bt_fill(to, layer->in_zero_point, copied);
            } else if (copies == 1) {
                bt_copy(to, x + source * layer->columns * pixel, copied);
            } else {
                const int8_t *from = x + source * layer->columns * layer->in_channels * layer->size;
                for (int32_t i = 0; i < copied / layer->size / copies; ++i) {
                    const int32_t value = bt_get(from, i, layer->size);
                    BT_UNROLLED for (int32_t copy = 0; copy < copies; ++copy) {
                        bt_put(to, i * copies + copy, layer->size, value);
                    }
                }
            }
        }
        bt_depthwise_row(layer, y + row * layer->out_columns * pixel, band, weights, channels);
    }
}
