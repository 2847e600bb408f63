/* A command is a descriptor, and a row in main.c. */
#ifndef QD_COMMAND_H
#define QD_COMMAND_H

#include "catalog.h"
#include "job.h"

/* An option belongs to one group, and a command takes whole groups. */
enum {
    QD_SCHEME_OPTIONS = 1 << 0,
    QD_FILTER_OPTIONS = 1 << 1,
    QD_RESTORE_OPTIONS = 1 << 2,
    QD_SYNTH_OPTIONS = 1 << 3,
    QD_VERIFY_OPTIONS = 1 << 4,
    QD_OUTPUT_OPTIONS = 1 << 5,
    QD_JOB_OPTIONS = 1 << 6,
    QD_COMMON_OPTIONS = 1 << 7,
    QD_SOURCE_OPTIONS = 1 << 8,
    QD_RUN_OPTIONS = 1 << 9,
    QD_PADDING_OPTIONS = 1 << 10,
    QD_REPORT_OPTIONS = 1 << 11,
    QD_CALIBRATION_OPTIONS = 1 << 12,
    QD_TEXT_OPTIONS = 1 << 13,
};

typedef enum { QD_PROGRESS_AUTO, QD_PROGRESS_BAR, QD_PROGRESS_LINES, QD_PROGRESS_NONE } qd_progress_mode;

enum { QD_MAX_OPERANDS = 3, QD_LEAST_CONTEXT = 4 };

typedef struct {
    const char *operands[QD_MAX_OPERANDS];
    QD_LIST(const char *) listed; /* the operands after those */
    qd_recipe recipe;
    /* The first value that has one. It is refused once the output is known. */
    struct {
        const char *value;
        bool is_in_rule;
    } unknown_scheme;
    qd_source_options source;
    qd_hints hints;
    const qd_format *format;
    qd_globs against;
    const char *output, *weights, *report, *parallel;
    struct {
        const char *from, *to, *type, *dump;
        qd_globs vocabularies, shortlist;
        bool is_upstream;
    } marian;
    struct {
        const char *text, *calibration_text, *reference, *saved_types;
        uint64_t length, n_tokens, size_bytes;
        double bits;
        bool makes_hessians, makes_sensitivities;
    } forward;
    /* For a conversion that is one step of several: whether it reports nothing, or what its report gains. */
    bool is_silent;
    const qd_text *more_members, *more_lines;
    bool has_memory, has_time_limit;
    uint64_t shard_bytes, memory_bytes, n_parameters, seed;
    qd_progress_mode progress;
    bool force, resumes, is_dry_run, is_quiet, is_verbose, wants_json, wants_help;
    double start_seconds;
    uint64_t stamp; /* of the words, in their order, but for the options that only say how to run or report */
} qd_arguments;

typedef struct {
    unsigned group;
    const char *name, *short_name, *value_name, *help; /* without help it is a spelling that is not listed */
    qd_status (*set)(qd_arguments *arguments, const char *value);
    size_t field;    /* without `set`: the offset of the bool that it sets, or of its value's text */
    bool takes_many; /* values, up to the next option */
} qd_cli_option;

/* Those of every group. Ends with zeros. */
extern const qd_cli_option qd_cli_options[];

#define QD_FIELD(member) .field = offsetof(qd_arguments, member)

typedef struct {
    const char *name;
    const char *link_name; /* of a link to the program that runs this command, or NULL */
    const char *operands[QD_MAX_OPERANDS];
    const char *listed_operand; /* follows them once or more; or NULL */
    const char *summary;
    const char *example;
    unsigned option_groups;
    const qd_cli_option *own_options; /* ends with zeros; or NULL */
    bool uses_mpi;
    /* Without MPI, `world` has only its rank. Rank 0 prints results; main prints the failure. */
    qd_status (*run)(qd_arguments *arguments, const qd_world *world);
} qd_command;

/* Ends with NULL. */
extern const qd_command *const qd_commands[];

/* `words` follow the command's name and end with NULL. */
qd_status qd_parse_arguments(const qd_command *command, char **words, qd_arguments *arguments);

void qd_free_arguments(qd_arguments *arguments);

void qd_describe_program(qd_text *out);
void qd_describe_command(qd_text *out, const qd_command *command);

/* Runs a conversion whose source and output are set, with the rest from the arguments, and reports on it. */
qd_status qd_run_conversion(const qd_arguments *arguments, const qd_world *world, qd_conversion conversion);

/* Opens a checkpoint as the source options say. */
qd_status qd_open_source(const qd_arguments *arguments, const char *path, qd_model *model);

/* With the weights of --weights, if it is given. */
qd_status qd_read_average(qd_arguments *arguments, const char *const *paths, size_t n_paths,
                          qd_average *average);

/* --to, or else the output's suffix, or else NULL. */
const qd_format *qd_requested_format(const qd_arguments *arguments, const char *output);

uint64_t qd_peak_memory_bytes(void);

/* "qd, safetensors, ..." */
void qd_list_sinks(qd_text *out);

#endif
