#include "core.h"

/* The part of a pooling window that is not padding. Strides count values. */
typedef struct {
    int32_t size, rows, columns, row_stride, column_stride;
} bt_window;

/* The sums of `count` channels, at most 8. */
BT_KERNEL void bt_window_sums(bt_window window, int32_t *sums, const int8_t *corner, int32_t count) {
#if BT_HELIUM
    if (count == 8) {
        int32x4_t first = vdupq_n_s32(0), second = first;
        for (int32_t row = 0; row < window.rows; ++row) {
            for (int32_t column = 0; column < window.columns; ++column) {
                const int8_t *bytes = corner + (row * window.row_stride + column * window.column_stride) * window.size;
                const int16_t *halves = (const int16_t *)(const void *)bytes;
                first = vaddq_s32(first, window.size == 1 ? vldrbq_s32(bytes) : vldrhq_s32(halves));
                second = vaddq_s32(second, window.size == 1 ? vldrbq_s32(bytes + 4) : vldrhq_s32(halves + 4));
            }
        }
        vstrwq_s32(sums, first);
        vstrwq_s32(sums + 4, second);
        return;
    }
#endif
    int32_t totals[8] = {0, 0, 0, 0, 0, 0, 0, 0};
    for (int32_t row = 0; row < window.rows; ++row) {
        for (int32_t column = 0; column < window.columns; ++column) {
            const int8_t *pixel = corner + (row * window.row_stride + column * window.column_stride) * window.size;
            BT_UNROLLED for (int32_t c = 0; c < count; ++c) {
                totals[c] += bt_get(pixel, c, window.size);
                BT_PIN(totals[c]);
            }
        }
    }
    BT_UNROLLED for (int32_t c = 0; c < count; ++c) sums[c] = totals[c];
}

/* Write the maxima of `count` channels, at most 16 bytes of them. */
BT_KERNEL void bt_window_peaks(bt_window window, int8_t *y, const int8_t *corner, int32_t count) {
#if BT_HELIUM
    const int32_t bytes = count * window.size;
    const mve_pred16_t some = bt_first_bytes(bytes);
    int8x16_t peaks = window.size == 1 ? vdupq_n_s8(INT8_MIN) : vreinterpretq_s8_s16(vdupq_n_s16(INT16_MIN));
    for (int32_t row = 0; row < window.rows; ++row) {
        for (int32_t column = 0; column < window.columns; ++column) {
            const int8_t *pixel = corner + (row * window.row_stride + column * window.column_stride) * window.size;
            const int8x16_t values = bytes == 16 ? vldrbq_s8(pixel) : vldrbq_z_s8(pixel, some);
            const int16x8_t halves = vmaxq_s16(vreinterpretq_s16_s8(peaks), vreinterpretq_s16_s8(values));
            peaks = window.size == 1 ? vmaxq_s8(peaks, values) : vreinterpretq_s8_s16(halves);
        }
    }
    bytes == 16 ? vstrbq_s8(y, peaks) : vstrbq_p_s8(y, peaks, some);
#else
    int32_t c = 0;
#if BT_DSP
    const int32_t words = count * window.size / 4, lowest = (int32_t)(window.size == 1 ? 0x80808080u : 0x80008000u);
    int32_t peaks[4] = {lowest, lowest, lowest, lowest};
    for (int32_t row = 0; row < window.rows; ++row) {
        for (int32_t column = 0; column < window.columns; ++column) {
            const int8_t *pixel = corner + (row * window.row_stride + column * window.column_stride) * window.size;
            BT_UNROLLED for (int32_t i = 0; i < words; ++i) {
                const int32_t values = bt_get_word(pixel + 4 * i);
                (void)(window.size == 1 ? __ssub8(values, peaks[i]) : __ssub16(values, peaks[i]));
                peaks[i] = (int32_t)__sel((uint32_t)values, (uint32_t)peaks[i]);
            }
        }
    }
    BT_UNROLLED for (int32_t i = 0; i < words; ++i) bt_put_word(y + 4 * i, peaks[i]);
    c = words * 4 / window.size;
#endif
    for (; c < count; ++c) {
        int32_t peak = window.size == 1 ? INT8_MIN : INT16_MIN;
        for (int32_t row = 0; row < window.rows; ++row) {
            for (int32_t column = 0; column < window.columns; ++column) {
                const int32_t value = bt_get(corner, row * window.row_stride + column * window.column_stride + c,
                                             window.size);
                peak = BT_MAX(peak, value);
            }
        }
        bt_put(y, c, window.size, peak);
    }
#endif
}
