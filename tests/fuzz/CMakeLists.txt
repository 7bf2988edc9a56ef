# With TROUPE_FUZZ these are libFuzzer programs, which scripts/fuzz runs. In any other build each is
# a test that replays its seeds, so that the targets keep compiling and what they found stays fixed.

if(NOT TROUPE_FUZZ)
  add_library(troupe_fuzz_replay OBJECT replay.cpp)
  target_link_libraries(troupe_fuzz_replay PUBLIC troupe::test_support)
endif()

# troupe_add_fuzzer(<name> <library>...)
function(troupe_add_fuzzer name)
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
  target_link_libraries(${name}_fuzzer PRIVATE ${ARGN})
  if(TROUPE_FUZZ)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(${name}_fuzzer PRIVATE troupe_fuzz_replay)
    add_test(NAME ${name}_seeds COMMAND ${name}_fuzzer -- tests/fuzz/seeds/${name}
             WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  endif()
endfunction()

troupe_add_fuzzer(grammars troupe::tokenizer_core)
troupe_add_fuzzer(requests troupe::server_core troupe::tokenizer_core)
troupe_add_fuzzer(safetensors troupe::weights)
troupe_add_fuzzer(templates troupe::tokenizer_core)
troupe_add_fuzzer(tiktoken troupe::tokenizer_core)
troupe_add_fuzzer(tokenizer_json troupe::tokenizer_core)
troupe_add_fuzzer(tool_calls troupe::tokenizer_core)
