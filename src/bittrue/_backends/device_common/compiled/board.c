/* Runs net_self_test on an emulated board. It prints the values that differ, the ticks of a loop of known length, the
   bytes of stack, and the ticks of each layer in the first run. Under QEMU's -icount, time advances by instructions. */
#include "net.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CONFIGURATION REGISTER(0xE000ED14)
#define COPROCESSORS REGISTER(0xE000ED88)
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_VALUE REGISTER(0xE000E018)
#define WRITE_TEXT 0x04
#define EXIT 0x18
#define SUCCESS 0x20026
#define STACK_WORDS 4096
#define PAINT 0xA5C3A5C3u

long net_self_test(void);
extern uint32_t stack_top;
static volatile uint32_t wraps;
static uint64_t started, ticks[NET_LAYER_COUNT + 1];

static void semihost(uintptr_t operation, uintptr_t argument) {
    register uintptr_t r0 __asm__("r0") = operation, r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void print(uint64_t number) {
    static char text[24];
    char *at = text + 22;
    *at = '\n';
    do *--at = (char)('0' + number % 10); while (number /= 10);
    semihost(WRITE_TEXT, (uintptr_t)at);
}

static uint64_t now(void) {
    uint32_t high, low;
    do high = wraps, low = -SYSTICK_VALUE & 0xFFFFFF; while (high != wraps);
    return (uint64_t)high << 24 | low;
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
    __asm__ volatile(".syntax unified\n1: subs %0, #1\n bne 1b" : "+l"(rounds) : : "cc");
    after_layer(NET_LAYER_COUNT);
    return ticks[NET_LAYER_COUNT];
}

static __attribute__((noinline)) void measure(void) {
    volatile uint32_t *stack;
    int unused = 0;
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    stack -= STACK_WORDS;
    for (int i = 0; i < STACK_WORDS; ++i) stack[i] = PAINT;
    SYSTICK_RELOAD = 0xFFFFFF;
    SYSTICK_VALUE = 0;
    SYSTICK_CONTROL = 7;
    const long wrong = net_self_test();
    while (unused < STACK_WORDS && stack[unused] == PAINT) ++unused;
    print((uint64_t)wrong);
    print(4 * (uint64_t)(STACK_WORDS - unused));
    print(time_loop(1));
    print(time_loop(1 + LOOP_INSTRUCTIONS / 2));
    for (int i = 0; i < NET_LAYER_COUNT; ++i) print(ticks[i]);
    semihost(EXIT, SUCCESS);
}

void reset(void) {
#ifdef __ARM_FP
    COPROCESSORS |= 0xFu << 20; /* turn on the FPU, and with it Helium */
    __asm__ volatile("dsb\n isb");
#endif
#ifndef __ARM_FEATURE_UNALIGNED
    CONFIGURATION |= 8; /* a larger core stands in, and must trap unaligned accesses too */
#endif
    measure();
}

static void fault(void) { semihost(EXIT, 0); }

static void tick(void) { ++wraps; }

__attribute__((section(".vectors"), used)) static const void *const vectors[16] = {
    &stack_top, reset, fault, fault, [15] = tick};
