# A script: writes OUTPUT, which defines troupe::build_id() from VERSION and SOURCES.
set(hashes "")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
string(SUBSTRING ${hash} 0 12 hash)
file(WRITE "${OUTPUT}"
     "namespace troupe { const char* build_id() { return \"${VERSION}+${hash}\"; } }\n")
