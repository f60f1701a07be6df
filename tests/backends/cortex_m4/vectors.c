/* The least that an MPS2 AN386 board needs to boot: a stack in its RAM, and the C library's entry point. */
extern void _start(void);

static const struct {
    void *stack;
    void (*reset)(void);
} vectors __attribute__((section(".vectors"), used)) = {(void *)0x20400000, _start};
