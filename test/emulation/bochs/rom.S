# The 64 KiB reset ROM, in place of a BIOS. Bochs has already put image.py's image in memory, so all
# that is left is what Linux's 64-bit boot protocol asks for: long mode, an identity map, flat
# segments with selectors 0x10 and 0x18, and the boot parameters in %rsi.
# The assembler's command line defines KERNEL_ENTRY and BOOT_PARAMS.

  .set ROM, 0xf0000
  .set PML4, 0x1000
  .set PDPT, 0x2000
  .set DIRECTORY, 0x3000
  .set STACK, 0x8000
  .set PRESENT_WRITABLE, 0x03
  .set LARGE_PAGE, 0x80
  .set EFER, 0xc0000080

  .code16
start:
  cli
  mov $2, %al  # open the A20 gate
  out %al, $0x92
  xor %ax, %ax
  mov %ax, %ds

  # Map the first GiB to itself, in 512 pages of 2 MiB. Memory starts out zeroed.
  movl $PDPT + PRESENT_WRITABLE, PML4
  movl $DIRECTORY + PRESENT_WRITABLE, PDPT
  mov $DIRECTORY, %bx
  mov $LARGE_PAGE + PRESENT_WRITABLE, %eax
map_page:
  mov %eax, (%bx)
  add $1 << 21, %eax
  add $8, %bx
  cmp $DIRECTORY + 512 * 8, %bx
  jne map_page

  # Turning on protection and paging together goes from real mode straight to long mode.
  lgdtl %cs:gdt_pointer - start
  mov $PML4, %eax
  mov %eax, %cr3
  mov $1 << 5, %eax  # PAE
  mov %eax, %cr4
  mov $EFER, %ecx
  rdmsr
  or $1 << 8, %eax  # LME
  wrmsr
  mov $0x80000011, %eax  # PG, ET, PE
  mov %eax, %cr0
  ljmpl $0x10, $ROM + long_mode - start

  .code64
long_mode:
  mov $0x18, %eax
  mov %eax, %ds
  mov %eax, %es
  mov %eax, %ss
  mov $STACK, %esp
  mov $BOOT_PARAMS, %esi
  mov $KERNEL_ENTRY, %eax
  jmp *%rax

  .balign 8
gdt:
  .quad 0, 0
  .quad 0x00af9b000000ffff  # 64-bit code
  .quad 0x00cf93000000ffff  # data
gdt_pointer:
  .word gdt_pointer - gdt - 1
  .long ROM + gdt - start

  .org 0xfff0  # where the CPU starts
  .code16
  ljmp $ROM >> 4, $0
  .org 0x10000
