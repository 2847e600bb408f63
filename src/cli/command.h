/* A command is a file with one descriptor, and a row in main.c. */
#ifndef QD_COMMAND_H
#define QD_COMMAND_H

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
};

typedef enum { QD_PROGRESS_AUTO, QD_PROGRESS_BAR, QD_PROGRESS_LINES, QD_PROGRESS_NONE } qd_progress_mode;

enum { QD_MAX_OPERANDS = 2 };

typedef struct {
    const char *operands[QD_MAX_OPERANDS];
    QD_LIST(const char *) listed; /* the operands after those */
    qd_recipe recipe;
    qd_source_options source;
    qd_hints hints;
    const qd_format *format;
    const char *against;
    uint64_t shard_bytes, memory_bytes, n_parameters, seed;
    qd_progress_mode progress;
    bool force, resumes, is_dry_run, is_quiet, is_verbose, wants_json, wants_help;
    double start_seconds;
} qd_arguments;

typedef struct {
    const char *name;
    const char *operands[QD_MAX_OPERANDS];
    const char *listed_operand; /* follows them once or more; or NULL */
    const char *summary;
    const char *example;
    unsigned option_groups;
    bool uses_mpi;
    /* Without MPI, `world` has only its rank. Rank 0 prints results; main prints the failure. */
    qd_status (*run)(qd_arguments *arguments, const qd_world *world);
} qd_command;

/* Ends with NULL. */
extern const qd_command *const qd_commands[];

/* `words` follow the command's name and end with NULL. */
qd_status qd_parse_arguments(const qd_command *command, char **words, qd_arguments *arguments);

void qd_describe_options(qd_text *out, unsigned groups);
void qd_describe_program(qd_text *out);
void qd_describe_command(qd_text *out, const qd_command *command);

/* Runs a conversion whose source and output are set, with the rest from the arguments, and reports on it. */
qd_status qd_run_conversion(const qd_arguments *arguments, const qd_world *world, qd_conversion conversion);

/* Opens a checkpoint as the source options say. */
qd_status qd_open_source(const qd_arguments *arguments, const char *path, qd_model *model);

/* --to, or else the output's suffix, or else NULL. */
const qd_format *qd_requested_format(const qd_arguments *arguments, const char *output);

/* "qd, safetensors, ..." */
void qd_list_sinks(qd_text *out);

#endif
