#include "layer.h"

/* A patch is what one output pixel reads: `depth` values for each tap of the kernel. */
#define BT_PATCH_BYTES(layer) ((layer)->kernel_rows * (layer)->kernel_columns * (layer)->depth * (layer)->size)
/* The taps of a kernel's row that follow each other in the input. */
#define BT_RUN(layer) ((layer)->dilation_x == 1 && (layer)->depth == (layer)->in_channels ? (layer)->kernel_columns : 1)

BT_KERNEL int32_t bt_is_inside(const bt_layer *layer, int32_t top, int32_t left) {
    const int32_t last_top = layer->rows - 1 - (layer->kernel_rows - 1) * layer->dilation_y;
    const int32_t last_left = layer->columns - 1 - (layer->kernel_columns - 1) * layer->dilation_x;
    const int32_t pads_rows = layer->pad_top || (layer->out_rows - 1) * layer->stride_y > last_top;
    const int32_t pads_columns = layer->pad_left || (layer->out_columns - 1) * layer->stride_x > last_left;
    return (!pads_rows || (top >= 0 && top <= last_top)) && (!pads_columns || (left >= 0 && left <= last_left));
}

BT_KERNEL const int8_t *bt_pixel(const bt_layer *layer, const int8_t *x, int32_t row, int32_t column) {
    return x + (row * layer->columns + column) * layer->in_channels * layer->size;
}

/* Copy the patch whose first tap is at `top` and `left`, with the zero point for padding. */
BT_KERNEL void bt_gather(const bt_layer *layer, int8_t *patch, const int8_t *x, int32_t top, int32_t left,
                         int32_t inside) {
    const int32_t tap = layer->depth * layer->size, run = BT_RUN(layer), width = layer->kernel_columns;
    if (inside) {
        const int8_t *corner = bt_pixel(layer, x, top, left);
        if (run == width && run * tap <= 16 && layer->kernel_rows <= 16) {
            BT_UNROLLED for (int32_t ky = 0; ky < layer->kernel_rows; ++ky) {
                bt_copy(patch + ky * run * tap, bt_pixel(layer, corner, ky * layer->dilation_y, 0), run * tap);
            }
            return;
        }
        BT_ROLLED for (int32_t ky = 0; ky < layer->kernel_rows; ++ky) {
            BT_ROLLED for (int32_t kx = 0; kx < width; kx += run, patch += run * tap) {
                bt_copy(patch, bt_pixel(layer, corner, ky * layer->dilation_y, kx * layer->dilation_x), run * tap);
            }
        }
        return;
    }
    bt_fill(patch, layer->in_zero_point, BT_PATCH_BYTES(layer));
    BT_ROLLED for (int32_t kx = 0; kx < width; kx += run, left += run * layer->dilation_x) {
        const int32_t first = BT_MAX(left, 0), bytes = (BT_MIN(left + run, layer->columns) - first) * tap;
        if (bytes <= 0) continue;
        int8_t *to = patch + (kx + first - left) * tap;
        BT_ROLLED for (int32_t ky = 0; ky < layer->kernel_rows; ++ky) {
            const int32_t row = top + ky * layer->dilation_y;
            if (row < 0 || row >= layer->rows) continue;
            bt_copy_some(to + ky * width * tap, bt_pixel(layer, x, row, first), bytes, tap, run * tap);
        }
    }
}
