#include "troupe/server/service/router.hpp"

#include <boost/test/unit_test.hpp>

#include "fakes.hpp"

namespace troupe::server {
namespace {

http_response refuse_in_another_shape(const api_error& cause) {
  auto response = error_response(cause);
  response.body = "another shape";
  return response;
}

BOOST_AUTO_TEST_SUITE(routing)

BOOST_AUTO_TEST_CASE(a_refusal_has_the_shape_of_its_routes_dialect) {
  const server_options options{.api_keys = {"key"}};
  manual_loop loop;
  scripted_engine engine;
  router routes(options, loop, engine, true);
  routes.add(generation_routes());
  routes.add({{.methods = {"POST"}, .paths = {"/other"}, .refuse = refuse_in_another_shape}});

  const header_list with_key{{"Authorization", "Bearer key"}};
  for (const auto& [status, method, headers] : {std::tuple{401, "POST", header_list{}},
                                                {403, "POST", {{"Origin", "https://foreign.test"}}},
                                                {405, "GET", with_key},
                                                {503, "POST", with_key}}) {
    for (const std::string path : {"/other", "/v1/completions"}) {
      const auto judged = routes.screen({.method = method, .path = path, .headers = headers});
      const auto response = routes.refuse(judged, judged.refusal.value());
      BOOST_TEST(response.status == status);
      BOOST_TEST(response.body.starts_with(path == "/other" ? "another shape" : R"({"error":)"));
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::server
