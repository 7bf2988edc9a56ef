#include "troupe/actors/tokenizer/schema/formats.hpp"

#include <map>

namespace troupe::schema {

std::string format_pattern(std::string_view format) {
  const std::string year = R"([1-9]\d{3})";
  const std::string leap_year =
      R"(([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00))";
  const std::string day_of_year =
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string date = "(" + year + "-" + day_of_year + "|" + leap_year + "-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string days = R"((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D))";

  const std::string label = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*";
  const std::string host = label + R"((\.)" + label + ")*";
  const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
  const std::string email = atom + R"((\.)" + atom + ")*@" + host + R"(\.[a-zA-Z]{2,})";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";

  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto up_to = [&](int groups) {
    return groups == 0 ? ""
                       : "(" + group + "(:" + group + "){0," + std::to_string(groups - 1) + "})?";
  };
  std::string ipv6 = group + "(:" + group + "){7}";
  for (int before = 0; before < 8; ++before) {
    ipv6 += "|" + up_to(before) + "::" + up_to(7 - before);
  }

  const std::string in_path = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2}))";
  const std::string tail = in_path + "*(#" + in_path + "*)?";
  const std::string uri = R"([a-zA-Z][a-zA-Z0-9+.-]*:(//([\w.~:-]+@)?)" + host +
                          R"((:\d{1,4})?([/?])" + tail + R"()?|(///|/?[\w+]))" + tail + ")";
  const std::string reference = uri + R"(|(/?[\w.~-]+)?(/[\w.~-]+)*/?([?#])" + in_path + "*)?";
  const std::string pointer = "(/([^~]|~[01])*)?";

  const std::map<std::string_view, std::string> patterns{
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", "P(" + days + "(" + hours + ")?|" + hours + R"(|\d+W))"},
      {"email", email},
      {"idn-email", email},
      {"hostname", host},
      {"idn-hostname", host},
      {"ipv4", byte + R"((\.)" + byte + "){3}"},
      {"ipv6", ipv6},
      {"uri", uri},
      {"iri", uri},
      {"uri-reference", reference},
      {"iri-reference", reference},
      {"uri-template", R"(([\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+(,\w+)*\})*)"},
      {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
      {"json-pointer", pointer},
      {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"},
  };
  const auto found = patterns.find(format);
  return found == patterns.end() ? "" : "^(" + found->second + ")$";
}

}  // namespace troupe::schema
