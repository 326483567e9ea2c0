#pragma once

#include <tensorbus/listings.h>
#include <nlohmann/json.hpp>

#include "client/cli/terminal.h"

// What more than one command says of a listing.
namespace tensorbus::cli {

using Json = nlohmann::ordered_json;

// In ASCII, so that no terminal can mistake a name for a command. With no indent it is one line.
void print_json(const Json& report, int indent = 2);

Json as_json(const NameInfo& name);
Json as_json(const Stats& stats);
Json as_json(const ClientInfo& client);
// Without what only Bus::routes() has.
Json summary_as_json(const RouteInfo& route);
Json as_json(const RouteInfo& route);

// Its name on this host, or else its number.
std::string user_of(const ClientInfo& client);
// As "3/64", and whether it has ended.
std::string depth_of(const RouteInfo& route);

}  // namespace tensorbus::cli
