# Defines troupe::xgrammar, and writes THIRD_PARTY_NOTICES into the build folder.
#
# No distribution packages xgrammar's C++ library, so it is built from its source release. Its own
# CMake files are passed over, because they force -Werror, LTO and Python bindings.

include(FetchContent)

set(TROUPE_XGRAMMAR_ARCHIVE "" CACHE STRING "xgrammar's source release. Empty lets pip download it.")

block(PROPAGATE troupe_xgrammar_SOURCE_DIR)
  set(version 0.2.9)
  set(sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
  set(archive "${TROUPE_XGRAMMAR_ARCHIVE}")
  if(NOT archive)
    set(folder "${PROJECT_BINARY_DIR}/downloads")
    set(archive "${folder}/xgrammar-${version}.tar.gz")
    if(NOT EXISTS "${archive}")
      # pip knows the user's mirror and proxy, and checks the hash before it opens the file.
      file(WRITE "${folder}/xgrammar.txt" "xgrammar==${version} --hash=sha256:${sha256}\n")
      execute_process(COMMAND python3 -m pip download --quiet --no-deps --no-binary xgrammar
                              --requirement xgrammar.txt
                      WORKING_DIRECTORY "${folder}" RESULT_VARIABLE failed)
      if(failed)
        message(FATAL_ERROR "python3 -m pip could not download xgrammar-${version}.tar.gz. Fetch "
                            "it elsewhere, and put it into ${folder} or name it in "
                            "-DTROUPE_XGRAMMAR_ARCHIVE.")
      endif()
    endif()
  endif()
  FetchContent_Declare(troupe_xgrammar URL "${archive}" URL_HASH SHA256=${sha256}
                       SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(troupe_xgrammar)
endblock()

block()
  set(root "${troupe_xgrammar_SOURCE_DIR}")
  file(GLOB sources "${root}/cpp/*.cc" "${root}/cpp/support/*.cc" "${root}/cpp/converter_ext/*.cc")

  # Its search for forced text has no bound, and a grammar may force text for ever.
  set(matcher "${PROJECT_BINARY_DIR}/xgrammar/grammar_matcher.cc")
  file(READ "${root}/cpp/grammar_matcher.cc" source)
  string(REPLACE "while (can_find_next_char)" "while (can_find_next_char && result.size() < 128)"
                 source "${source}")
  file(WRITE "${matcher}.new" "${source}")
  file(COPY_FILE "${matcher}.new" "${matcher}" ONLY_IF_DIFFERENT)
  list(TRANSFORM sources REPLACE ".*/grammar_matcher\\.cc$" "${matcher}")

  add_library(troupe_xgrammar STATIC ${sources} "${CMAKE_CURRENT_LIST_DIR}/xgrammar_log.cpp")
  add_library(troupe::xgrammar ALIAS troupe_xgrammar)
  # It is written in C++17, and clang refuses it as C++20.
  set_target_properties(troupe_xgrammar PROPERTIES EXPORT_NAME xgrammar CXX_STANDARD 17
                                                   EXPORT_COMPILE_COMMANDS OFF)
  foreach(folder include cpp 3rdparty/dlpack/include 3rdparty/picojson)
    target_include_directories(troupe_xgrammar SYSTEM PUBLIC "$<BUILD_INTERFACE:${root}/${folder}>")
  endforeach()
  target_compile_definitions(troupe_xgrammar PUBLIC XGRAMMAR_LOG_CUSTOMIZE=1
                             XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
  # Without optimisation a mask takes ten times as long, so every build type has it.
  target_compile_options(troupe_xgrammar PRIVATE -O2 -w -fno-sanitize=all)

  file(READ "${root}/NOTICE" notice)
  file(READ "${root}/LICENSE" licence)
  file(READ "${root}/3rdparty/dlpack/LICENSE" dlpack)
  file(READ "${root}/3rdparty/picojson/picojson.h" picojson)
  string(FIND "${picojson}" "#pragma once" licence_end)
  string(SUBSTRING "${picojson}" 0 ${licence_end} picojson)
  file(WRITE "${PROJECT_BINARY_DIR}/THIRD_PARTY_NOTICES"
       "Troupe contains xgrammar, which contains DLPack and picojson. "
       "Its FindJumpForwardString is changed to stop after 128 bytes.\n\n"
       "${notice}\n${licence}\nDLPack\n\n${dlpack}\npicojson\n\n${picojson}")
endblock()
