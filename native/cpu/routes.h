// Which tokens meet which matrix. A use is one token's product with one matrix.
#pragma once

#include "product.h"

#include <algorithm>

namespace sfi::cpu {

// The uses of one matrix.
struct Route {
    int32_t matrix;
    int32_t first; // in the order of the routes
    int32_t n;
};

struct RouteList {
    const Route * routes;
    int           n;

    const Route * begin() const { return routes; }
    const Route * end() const { return routes + n; }
};

// One thread's view of them.
class Routes {
  public:
    Routes(const Product & p, Arena & arena) :
        p_(p),
        only_{0, 0, p.n_tokens},
        order_(arena.take<int32_t>(p.n_uses())),
        routes_(arena.take<Route>(p.experts.count)),
        ends_(arena.take<int>(2)),
        places_(arena.take<int>(p.experts.count)) {}

    // With experts, this syncs the team.
    void find(const Team & team) const {
        if (p_.experts.choices) {
            if (team.ith == 0) {
                sort();
            }
            team.sync();
        }
    }

    // Those with up to SFI_MAX_STEPS uses, and the others.
    RouteList thin() const {
        return p_.experts.choices ? RouteList{routes_, ends_[0]} : RouteList{&only_, is_thin(only_.n)};
    }
    RouteList wide() const {
        return p_.experts.choices ? RouteList{routes_ + ends_[0], ends_[1] - ends_[0]}
                                  : RouteList{&only_, !is_thin(only_.n)};
    }

    const float * x(int i) const {
        return p_.x + size_t(p_.experts.share_x ? use(i) / p_.experts.n_used : use(i)) * p_.n_columns;
    }

    float * out(int i) const { return p_.out + size_t(use(i)) * p_.n_rows; }

    static bool is_thin(int n_uses) { return n_uses <= SFI_MAX_STEPS; }

  private:
    int use(int i) const { return p_.experts.choices ? order_[i] : i; }

    int choice(int use) const {
        return p_.experts.choices[use / p_.experts.n_used * p_.experts.stride + use % p_.experts.n_used];
    }

    // A counting sort.
    void sort() const {
        int * const counts = places_;
        std::fill_n(counts, p_.experts.count, 0);
        for (int use = 0; use < p_.n_uses(); ++use) {
            if (choice(use) >= 0) {
                ++counts[choice(use)];
            }
        }
        int n_routes = 0, n_placed = 0;
        for (const bool thin : {true, false}) {
            for (int matrix = 0; matrix < p_.experts.count; ++matrix) {
                if (counts[matrix] > 0 && is_thin(counts[matrix]) == thin) {
                    routes_[n_routes++] = {matrix, n_placed, counts[matrix]};
                    n_placed += counts[matrix];
                }
            }
            ends_[!thin] = n_routes;
        }
        std::for_each(routes_, routes_ + n_routes, [&](const Route & route) { places_[route.matrix] = route.first; });
        for (int use = 0; use < p_.n_uses(); ++use) {
            if (choice(use) >= 0) {
                order_[places_[choice(use)]++] = use;
            } else {
                std::fill_n(p_.out + size_t(use) * p_.n_rows, p_.n_rows, 0.0f);
            }
        }
    }

    const Product & p_;
    const Route     only_; // of a plain matrix
    int32_t *       order_;
    Route *         routes_;
    int *           ends_;
    int *           places_;
};

// Calls f(route, i) for this thread's share of the items, of which each route has count(route).
template <class Count, class F> void share_out(RouteList routes, const Team & team, Count count, F f) {
    int total = 0;
    for (const Route & route : routes) {
        total += count(route);
    }
    Range mine = team.share(total);
    for (const Route & route : routes) {
        const int n = count(route);
        for (int i = std::max(mine.begin, 0); i < std::min(mine.end, n); ++i) {
            f(route, i);
        }
        mine = {mine.begin - n, mine.end - n};
    }
}

} // namespace sfi::cpu
