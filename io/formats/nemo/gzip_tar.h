/* A tar under gzip, opened in one pass. */
#ifndef QD_GZIP_TAR_H
#define QD_GZIP_TAR_H

#include "tree.h"

/* qd_tree_open_tar for the content of a gzip file, which it gives too. */
qd_status qd_tree_open_gzip_tar(qd_model *model, qd_reader *reader, qd_range compressed, qd_range *content,
                                qd_tree *tree);

#endif
