/* The linker is given `boot`, where the core looks for its vectors, and `ram`, where the board has 16 MB. */
ENTRY(reset)
SECTIONS {
    .vectors boot : { KEEP(*(.vectors)) }
    .text ram : { *(.text*) *(.rodata*) }
    .data : { *(.data*) *(.bss*) *(COMMON) }
    stack_top = ram + 16M;
    ASSERT(. + 64K <= stack_top, "the model does not fit the emulated board")
}
