// Chooses a reply's tokens.
#include "answer.h"
#include "sfi-chat.h"
#include "writer.h"

#include <algorithm>
#include <climits>
#include <cmath>

// Opened up by patches/.
void           common_init_sampler_from_model(const llama_model * model, common_params_sampling & params);
LLAMA_API void llama_grammar_limit_work(int64_t units);

using sfi::json;

namespace {

struct WorkLimit {
    explicit WorkLimit(int64_t units) { llama_grammar_limit_work(units); }
    ~WorkLimit() { llama_grammar_limit_work(INT64_MAX); }
};

// Tokens whose pieces are exactly `text`. SentencePiece would add a space at the start, and after each special token.
llama_tokens spell(const llama_vocab * vocab, const std::string & text) {
    const llama_tokens usual = common_tokenize(vocab, text, false, true);
    llama_tokens       tokens;
    size_t             at   = 0;
    const auto         take = [&](llama_token token) {
        const std::string piece = common_token_to_piece(vocab, token);
        const bool        fits  = text.compare(at, piece.size(), piece) == 0;
        if (fits) {
            tokens.push_back(token);
            at += piece.size();
        }
        return fits;
    };
    for (const llama_token token : usual) {
        if (take(token)) {
            continue;
        }
        // A line break takes the space, and is left out with it.
        const llama_tokens lead  = common_tokenize(vocab, "\n", false);
        const llama_tokens again = common_tokenize(vocab, "\n" + common_token_to_piece(vocab, token).substr(1), false);
        if (again.size() < lead.size() || !std::all_of(again.begin() + lead.size(), again.end(), take)) {
            return usual;
        }
    }
    return at == text.size() ? tokens : usual;
}

common_chat_input spelled(const llama_vocab * vocab, const std::string & text) {
    common_chat_input input;
    for (const llama_token token : spell(vocab, text)) {
        input.append(common_token_to_piece(vocab, token), token);
    }
    return input.text == text ? input : common_chat_input(text);
}

common_params_sampling read_settings(const llama_model * model, const json & request) {
    common_params_sampling params;
    common_init_sampler_from_model(model, params);
    params.no_perf         = true;
    params.seed            = request.value("seed", params.seed);
    params.temp            = request.value("temperature", params.temp);
    params.top_k           = request.value("top_k", params.top_k);
    params.top_p           = request.value("top_p", params.top_p);
    params.min_p           = request.value("min_p", params.min_p);
    params.typ_p           = request.value("typical_p", params.typ_p);
    params.penalty_repeat  = request.value("repeat_penalty", params.penalty_repeat);
    params.penalty_present = request.value("presence_penalty", params.penalty_present);
    params.penalty_freq    = request.value("frequency_penalty", params.penalty_freq);
    params.penalty_last_n  = request.value("repeat_last_n", params.penalty_last_n);
    params.mirostat        = request.value("mirostat", params.mirostat);
    params.mirostat_tau    = request.value("mirostat_tau", params.mirostat_tau);
    params.mirostat_eta    = request.value("mirostat_eta", params.mirostat_eta);

    // A GGUF can say anything. Upstream aborts on an unknown mirostat, and allocates for penalty_last_n,
    // of which -1 becomes the most.
    params.mirostat       = params.mirostat == 1 || params.mirostat == 2 ? params.mirostat : 0;
    params.penalty_last_n = int32_t(std::min<uint32_t>(params.penalty_last_n, 1 << 16));
    if (params.temp <= 0) { // greedy, but typical sampling may drop the best token
        params.typ_p = 1;
    }
    for (const auto & pair : request.at("logit_bias")) {
        params.logit_bias.push_back({pair.at(0).get<llama_token>(), float(pair.at(1).get<double>())});
    }
    return params;
}

void set_grammar(common_params_sampling & params, const llama_vocab * vocab, const common_chat_params & format) {
    if (format.grammar.empty()) {
        return;
    }
    params.grammar      = {COMMON_GRAMMAR_TYPE_TOOL_CALLS, format.grammar};
    params.grammar_lazy = format.grammar_lazy;
    common_sampling_add_preserved_tokens(params, vocab, format.preserved_tokens);
    common_sampling_add_grammar_triggers(params, vocab, format.grammar_triggers);
}

// Also without a budget (-1): a lazy grammar has to know when the model is reasoning.
void set_budget(common_params_sampling & params, const llama_vocab * vocab, const common_chat_params & format,
                int64_t budget, const std::string & closing) {
    if (format.thinking_end_tags.empty()) {
        return;
    }
    const llama_tokens prompt = spell(vocab, format.generation_prompt);
    // Without a start tag, a reply begins with its reasoning.
    const llama_tokens start = format.thinking_start_tag.empty() ? prompt : spell(vocab, format.thinking_start_tag);

    params.reasoning_budget_start = start;
    for (const auto & tag : format.thinking_end_tags) {
        params.reasoning_budget_end.push_back(spell(vocab, tag));
    }
    params.reasoning_budget_forced = spell(vocab, closing);

    if (budget >= 0) {
        // Upstream counts the prompt's tokens too, and would take the "\n" of "<think>\n" for the end it has forced.
        const auto opened = std::find_end(prompt.begin(), prompt.end(), start.begin(), start.end());
        const auto given  = opened == prompt.end() ? 0 : prompt.end() - (opened + start.size());

        params.reasoning_budget_tokens = int32_t(std::min<int64_t>(budget + given, INT_MAX));
    }
}

} // namespace

const char * sfi_writer_open(const sfi_format * format, const char * request, sfi_writer ** out) {
    return sfi::answer([&] {
        const json          given = json::parse(request);
        const llama_vocab * vocab = llama_model_get_vocab(format->model);
        const auto &        start = format->params->generation_prompt;

        common_params_sampling params = read_settings(format->model, given);
        llama_tokens           prefill;
        if (const std::string own = given.value("grammar", std::string()); !own.empty()) {
            params.grammar = {COMMON_GRAMMAR_TYPE_USER, own};
        } else {
            set_grammar(params, vocab, *format->params);
            set_budget(params, vocab, *format->params, given.value("reasoning_budget", int64_t(-1)),
                       given.value("closing", std::string()));
            if (params.grammar.empty() || params.grammar_lazy) {
                params.generation_prompt = start;
            } else { // the grammar starts with it, and upstream would feed it other text
                prefill = spell(vocab, start);
            }
        }

        const auto         work = given.at("work").get<int64_t>();
        const WorkLimit    limit(work);
        common_sampler_ptr sampler(common_sampler_init(format->model, params));
        for (const llama_token token : prefill) {
            common_sampler_accept(sampler.get(), token, true);
        }
        llama_sampler_reset(common_sampler_get(sampler.get())); // penalties are for the reply alone

        *out = new sfi_writer{*format, work, std::move(sampler), spelled(vocab, start), start.size()};
        return json::object();
    });
}

const char * sfi_writer_sample(sfi_writer * writer, llama_context * ctx) {
    return sfi::answer([&] {
        if (!llama_get_logits_ith(ctx, -1)) {
            throw std::runtime_error("the context has no logits");
        }
        const WorkLimit   limit(writer->work);
        common_sampler *  sampler = writer->sampler.get();
        const llama_token token   = common_sampler_sample(sampler, ctx, -1);

        const llama_token_data_array * candidates = common_sampler_get_candidates(sampler, false);
        if (candidates->data[candidates->selected].logit == -INFINITY) {
            throw std::runtime_error("no token fits");
        }
        common_sampler_accept(sampler, token, true);
        return json{{"token", token}};
    });
}

void sfi_writer_free(sfi_writer * writer) { delete writer; }
