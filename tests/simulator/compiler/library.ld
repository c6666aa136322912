/* Gathers what the runner must find in a compiled Metal library. */
SECTIONS {
  threadgroup_memory : ALIGN(16) {
    HIDDEN(simulator_threadgroup_begin = .);
    . += 4096; /* instrument.py puts a gap after each variable, and this one comes before the first */
    KEEP(*(threadgroup_memory))
    . = ALIGN(16);
    HIDDEN(simulator_threadgroup_end = .);
  }
  threadgroup_variables : ALIGN(8) {
    HIDDEN(simulator_variables_begin = .);
    KEEP(*(threadgroup_variables))
    HIDDEN(simulator_variables_end = .);
  }
  function_constants : ALIGN(4) {
    HIDDEN(simulator_constants_begin = .);
    *(function_constants)
    HIDDEN(simulator_constants_end = .);
  }
  /* Renamed so that the loader does not run them: they may divide by a function constant that is not set yet. */
  initializers : ALIGN(8) {
    HIDDEN(simulator_initializers_begin = .);
    KEEP(*(.init_array))
    HIDDEN(simulator_initializers_end = .);
  }
} INSERT AFTER .dynamic;
