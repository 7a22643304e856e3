// Guesses from a second model or a head, through upstream's common/speculative.
#include "sfi-chat.h"
#include "speculative.h"

#include <algorithm>
#include <exception>

struct sfi_guesser {
    llama_context *        heard; // the model's context, for a head
    llama_context *        own;
    common_speculative_ptr speculative;
    common_batch           batch;

    // Runs `work` on the guesser's threads, once its rows from `position` on are gone. False if that fails.
    template <class F> bool from(int32_t position, F work) {
        const auto call = [](void * data) -> int32_t { return (*static_cast<F *>(data))(); };
        return llama_memory_seq_rm(llama_get_memory(own), 0, position, -1) && sfi_with_threads(own, call, &work);
    }
};

int32_t sfi_shares_vocabulary(const llama_model * model, const llama_model * drafter) {
    try {
        return common_speculative_are_compatible(model, drafter);
    } catch (const std::exception &) {
        return false;
    }
}

sfi_guesser * sfi_guesser_open(llama_context * target, llama_context * own, const char * type) {
    try {
        common_params_speculative params;
        params.types                  = {common_speculative_type_from_name(type)};
        params.draft.n_max            = SFI_MAX_STEPS - 1;
        params.draft.backend_sampling = false;
        params.draft.ctx_tgt          = target;
        params.draft.ctx_dft          = own;

        common_speculative_ptr speculative(common_speculative_init(params, 1));
        const bool             is_head = params.types[0] != COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE;
        return speculative
                   ? new sfi_guesser{is_head ? target : nullptr, own, std::move(speculative), common_batch(target)}
                   : nullptr;
    } catch (const std::exception &) {
        return nullptr;
    }
}

int32_t sfi_guesser_follow(sfi_guesser * guesser, const int32_t * tokens, int32_t n_tokens, int32_t position) {
    return guesser->from(position, [&] {
        guesser->batch.clear();
        for (int32_t i = 0; i < n_tokens; ++i) {
            guesser->batch.add(tokens[i], position + i, 0, true);
        }
        return common_speculative_process(guesser->speculative.get(), guesser->batch);
    });
}

void sfi_guesser_keep(sfi_guesser * guesser, int32_t n_drafted) {
    common_speculative_accept(guesser->speculative.get(), 0, uint16_t(n_drafted));
}

int32_t sfi_guesser_guess(sfi_guesser * guesser, int32_t unread, int32_t token, int32_t position,
                          int32_t (*goes_on)(float), int32_t * guesses) {
    llama_tokens result;
    guesser->from(position - (unread != LLAMA_TOKEN_NULL), [&] {
        const llama_tokens no_prompt;

        common_speculative_draft_params & params = common_speculative_get_draft_params(guesser->speculative.get(), 0);
        params                                   = {};
        params.drafting                          = true;
        params.pos0                              = position;
        params.id_unread                         = unread;
        params.id_last                           = token;
        params.prompt                            = &no_prompt;
        params.result                            = &result;
        params.goes_on                           = goes_on;
        common_speculative_draft(guesser->speculative.get());
        return true;
    });
    std::copy(result.begin(), result.end(), guesses);
    return int32_t(result.size());
}

void sfi_guesser_free(sfi_guesser * guesser) {
    llama_context * const heard = guesser->heard;
    delete guesser;
    if (heard) { // upstream leaves these outputs on, and the last layer could then skip nothing of a prompt
        llama_set_embeddings_nextn(heard, false, false);
        for (int32_t layer = 0; layer < llama_model_n_layer(llama_get_model(heard)); ++layer) {
            llama_set_embeddings_layer_inp(heard, uint32_t(layer), false);
        }
    }
}
