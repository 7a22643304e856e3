#include "product.h"

#include "simd.h"
#include "thin.h"
#include "wide.h"

#if defined(SFI_SIMD_X86)

namespace sfi::cpu {

size_t product_work_size(const Product & p, int n_threads) {
    Arena        arena(nullptr);
    const Routes routes(p, arena);
    return Arena::kAlign + arena.size() + thin_work_size(p) +
           (Routes::is_thin(p.n_uses()) ? 0 : wide_work_size(p, n_threads));
}

void product(const Product & p, const Team & team, void * work) {
    Arena        arena(aligned(work));
    const Routes routes(p, arena);
    char * const for_thin = arena.take<char>(thin_work_size(p));

    routes.find(team);
    if (routes.thin().n > 0) {
        thin_product(p, routes, team, for_thin);
    }
    if (routes.wide().n > 0) {
        wide_product(p, routes, team, arena.take<char>(0));
    }
}

} // namespace sfi::cpu

#endif
