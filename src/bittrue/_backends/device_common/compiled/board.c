/* Runs net_self_test on an emulated board. It prints the values that differ, the ticks of a loop of known length, the
   bytes of stack, and the ticks of each layer in the first run. Under QEMU's -icount, time advances by instructions. */
#include "net.h"

#define WRITE_TEXT 0x04
#define EXIT 0x18
#define SUCCESS 0x20026
#define STACK_WORDS 4096
#define PAINT 0xA5C3A5C3u

extern uint32_t stack_top;
static uint64_t started, ticks[NET_LAYER_COUNT + 1];
static void measure(void);

#include BOARD_CODE

static void print(uint64_t number) {
    static char text[24];
    char *at = text + 22;
    *at = '\n';
    do *--at = (char)('0' + number % 10); while (number /= 10);
    semihost(WRITE_TEXT, (uintptr_t)at);
}

__attribute__((noinline)) void before_layer(void) { started = now(); }

__attribute__((noinline)) void after_layer(int index) {
    const uint64_t passed = now() - started;
    if (!ticks[index]) ticks[index] = passed;
}

/* The ticks of twice as many instructions as `rounds`, and of the hooks. */
static __attribute__((noinline)) uint64_t time_loop(uint32_t rounds) {
    ticks[NET_LAYER_COUNT] = 0;
    before_layer();
    spin(rounds);
    after_layer(NET_LAYER_COUNT);
    return ticks[NET_LAYER_COUNT];
}

static __attribute__((noinline)) void measure(void) {
    volatile uint32_t *stack;
    int unused = 0;
    READ_STACK_POINTER(stack);
    stack -= STACK_WORDS;
    for (int i = 0; i < STACK_WORDS; ++i) stack[i] = PAINT;
    const long wrong = net_self_test();
    while (unused < STACK_WORDS && stack[unused] == PAINT) ++unused;
    print((uint64_t)wrong);
    print(4 * (uint64_t)(STACK_WORDS - unused));
    print(time_loop(1));
    print(time_loop(1 + LOOP_INSTRUCTIONS / 2));
    for (int i = 0; i < NET_LAYER_COUNT; ++i) print(ticks[i]);
    semihost(EXIT, SUCCESS);
}
