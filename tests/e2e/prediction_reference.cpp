// Runs a model's prediction layers through llama.cpp, whose llama-imatrix b10572 cannot.
//
// usage: prediction_reference MODEL CHUNK_LENGTH TOKEN...
//
// For each weight of those layers it prints the name and the mean squared inputs, one block per expert or head.
// Link it with llama.cpp's libllama and libggml-base; llama-ext.h is in its src folder.

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "ggml.h"
#include "llama-ext.h"
#include "llama.h"

struct Squares {
    std::vector<double> sums;
    std::vector<double> counts;
};

static std::map<std::string, Squares> by_weight;

static const char * row_of(const ggml_tensor * tensor, int64_t second, int64_t third) {
    return static_cast<const char *>(tensor->data) + second * tensor->nb[1] + third * tensor->nb[2];
}

static bool observe(ggml_tensor * product, bool only_asks, void *) {
    const bool has_experts = product->op == GGML_OP_MUL_MAT_ID;
    const bool is_product = has_experts || product->op == GGML_OP_MUL_MAT;
    const bool is_wanted = is_product && std::string(product->src[0]->name).rfind("blk.", 0) == 0;
    if (only_asks || !is_wanted) {
        return is_wanted || !only_asks;
    }
    const ggml_tensor * weight = product->src[0];
    const ggml_tensor * input = product->src[1];
    const int64_t width = weight->ne[0];
    Squares & squares = by_weight[weight->name];
    squares.sums.resize(width * weight->ne[2]);
    squares.counts.resize(weight->ne[2]);
    for (int64_t third = 0; third < product->ne[2]; ++third) {
        for (int64_t second = 0; second < product->ne[1]; ++second) {
            int64_t matrix = third % weight->ne[2];
            if (has_experts) {
                matrix = reinterpret_cast<const int32_t *>(row_of(product->src[2], third, 0))[second];
            }
            const float * row = reinterpret_cast<const float *>(row_of(input, second % input->ne[1], third));
            for (int64_t column = 0; column < width; ++column) {
                squares.sums[matrix * width + column] += double(row[column]) * row[column];
            }
            squares.counts[matrix] += 1;
        }
    }
    return true;
}

// Decodes the tokens from `first` on, each beside the row of `hidden` before it. Returns their new rows.
static std::vector<float> decode(llama_context * context, std::vector<llama_token> tokens, int first, std::vector<float> hidden) {
    const int count = int(tokens.size()) - first;
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int row = 0; row < count; ++row) {
        batch.token[row] = tokens[first + row];
        batch.pos[row] = first + row;
        batch.n_seq_id[row] = 1;
        batch.seq_id[row][0] = 0;
        batch.logits[row] = true;
    }
    batch.embd = first > 0 ? hidden.data() : nullptr;
    llama_memory_clear(llama_get_memory(context), true);
    if (llama_decode(context, batch) != 0) {
        std::exit(1);
    }
    batch.embd = nullptr;
    llama_batch_free(batch);
    const float * result = llama_get_embeddings_nextn(context);
    return {result, result + count * llama_model_n_embd_out(llama_get_model(context))};
}

int main(int count, char ** arguments) {
    llama_backend_init();
    llama_model_params model_settings = llama_model_default_params();
    model_settings.load_mtp = true;
    llama_model * model = llama_model_load_from_file(arguments[1], model_settings);
    if (!model) {
        return 1;
    }
    llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = 1;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    llama_context * trunk = llama_init_from_model(model, settings);
    settings.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    settings.cb_eval = observe;
    llama_context * predictor = llama_init_from_model(model, settings);
    if (!trunk || !predictor) {
        return 1;
    }
    llama_set_embeddings_nextn(trunk, true, false);
    llama_set_embeddings_nextn(predictor, true, true);

    const size_t chunk_length = std::atoi(arguments[2]);
    std::vector<llama_token> tokens;
    for (int index = 3; index < count; ++index) {
        tokens.push_back(std::atoi(arguments[index]));
        if (tokens.size() == chunk_length) {
            std::vector<float> hidden = decode(trunk, tokens, 0, {});
            for (int layer = 0; layer < llama_model_n_layer_nextn(model); ++layer) {
                llama_set_nextn_layer_offset(predictor, layer);
                hidden = decode(predictor, tokens, layer + 1, hidden);
            }
            tokens.clear();
        }
    }

    for (const auto & [name, squares] : by_weight) {
        std::printf("%s:", name.c_str());
        const size_t width = squares.sums.size() / squares.counts.size();
        for (size_t index = 0; index < squares.sums.size(); ++index) {
            const double rows = squares.counts[index / width];
            std::printf(" %.4g", rows > 0 ? squares.sums[index] / rows : 1.0);
        }
        std::printf("\n");
    }
}
