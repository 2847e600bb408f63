#include "text_pattern.h"

#include "arena.h"
#include "arithmetic.h"

#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* A repeated group takes memory for each round, and the limit on steps ends a pattern that explodes. */
enum {
    FIRST_STACK_BYTES = 32 << 10,
    MAX_STACK_BYTES = 256 << 20,
    LEAST_STEPS = 10 << 20,
    STEPS_PER_BYTE = 64
};

struct qd_text_pattern {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
};

static qd_status fail_with(int error) {
    if (error == PCRE2_ERROR_NOMEMORY || error == PCRE2_ERROR_HEAP_FAILED) return qd_fail_memory();
    PCRE2_UCHAR cause[256];
    pcre2_get_error_message(error, cause, sizeof cause);
    return qd_fail("PCRE2 cannot apply a pattern of the tokenizer (%s)", (const char *)cause);
}

static qd_status compile(qd_text_pattern *p, const char *source, uint32_t options) {
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    QD_NEED(context);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int error;
    p->code = pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_UTF | options, &error,
                            &(PCRE2_SIZE){0}, context);
    pcre2_compile_context_free(context);
    if (!p->code) return fail_with(error);
    QD_NEED(p->match = pcre2_match_data_create(1, NULL));
    QD_NEED(p->context = pcre2_match_context_create(NULL));
    pcre2_set_heap_limit(p->context, 4 * (MAX_STACK_BYTES >> 10));
    /* Where a system forbids compiled code, PCRE2 interprets the pattern. */
    pcre2_jit_compile(p->code, PCRE2_JIT_COMPLETE);
    return QD_OK;
}

qd_status qd_text_pattern_open(const char *source, bool is_literal, qd_text_pattern **pattern) {
    QD_NEED(*pattern = calloc(1, sizeof **pattern));
    if (is_literal) return compile(*pattern, source, PCRE2_LITERAL);
    qd_text translated = {0};
    qd_status status = qd_translate_oniguruma(source, &translated);
    if (status == QD_OK) status = compile(*pattern, translated.data, PCRE2_UCP | PCRE2_MULTILINE);
    qd_text_free(&translated);
    return status;
}

void qd_text_pattern_close(qd_text_pattern *pattern) {
    if (!pattern) return;
    pcre2_jit_stack_free(pattern->stack);
    pcre2_match_context_free(pattern->context);
    pcre2_match_data_free(pattern->match);
    pcre2_code_free(pattern->code);
    free(pattern);
}

static int run(qd_text_pattern *p, qd_chars text, size_t at) {
    return pcre2_match(p->code, (PCRE2_SPTR)text.data, text.length, at, PCRE2_NO_UTF_CHECK, p->match,
                       p->context);
}

static qd_status search(qd_text_pattern *p, qd_chars text, size_t at, qd_text_match *match) {
    pcre2_set_match_limit(p->context,
                          (uint32_t)qd_min(LEAST_STEPS + STEPS_PER_BYTE * text.length, UINT32_MAX));
    int result = run(p, text, at);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT && !p->stack) {
        QD_NEED(p->stack = pcre2_jit_stack_create(FIRST_STACK_BYTES, MAX_STACK_BYTES, NULL));
        pcre2_jit_stack_assign(p->context, NULL, p->stack);
        result = run(p, text, at);
    }
    match->is_found = result >= 0;
    if (!match->is_found) return result == PCRE2_ERROR_NOMATCH ? QD_OK : fail_with(result);
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(p->match);
    match->start = ends[0];
    match->end = ends[1];
    return QD_OK;
}

qd_status qd_text_pattern_next(qd_text_pattern *pattern, qd_chars text, qd_text_match *match) {
    qd_text_match last = *match;
    QD_TRY(search(pattern, text, last.end, match));
    if (!last.is_found || !match->is_found || match->end > last.end) return QD_OK;
    /* An empty match does not count where the last one ended. */
    match->is_found = false;
    if (last.end == text.length) return QD_OK;
    qd_next_character(text, &last.end);
    return search(pattern, text, last.end, match);
}
