# Takes the spaces and line ends off the build options, and checks the switches, since CMake
# takes any word that it does not know for ON. Including it does both.

string(ASCII 194 160 no_break_space)
set(NVTE_SPACE "([ \t\r\n]|${no_break_space})")

# For a message: the start of the text, with a ? for each byte that is not printable ASCII.
function(nvte_quote result text)
  string(SUBSTRING "${text}" 0 60 text)
  string(REGEX REPLACE "[^ -~]" "?" text "${text}")
  set(${result} "'${text}'" PARENT_SCOPE)
endfunction()

set(switches USE_FUSED_ATTN_AOTRITON USE_FUSED_ATTN_CK NVTE_AOTRITON_NATURAL_EXP NVTE_BUILD_PYTHON)
foreach(name IN LISTS switches ITEMS
    NVTE_SANITIZE NVTE_CK_INSTANCES NVTE_CK_COMPILER NVTE_AITER_PATH AOTRITON_PATH)
  if(NOT DEFINED CACHE{${name}})
    continue()
  endif()
  string(REGEX REPLACE "^${NVTE_SPACE}+|${NVTE_SPACE}+$" "" value "$CACHE{${name}}")
  set_property(CACHE ${name} PROPERTY VALUE "${value}")
  string(TOLOWER "${value}" word)
  if(name IN_LIST switches AND NOT word MATCHES "^(0|1|true|false|on|off|yes|no|y|n)?$")
    nvte_quote(shown "${value}")
    message(FATAL_ERROR "${name} is ${shown}; expected 0, 1, true, false, on or off")
  endif()
endforeach()
