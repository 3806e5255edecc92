/* A circular list whose links are the first members of its items. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

struct link {
    struct link *next, *previous;
};

static inline void list_init(struct link *list) { list->next = list->previous = list; }

static inline bool list_is_empty(const struct link *list) { return list->next == list; }

/* The item after `item`, or NULL. */
static inline void *list_next(const struct link *list, const struct link *item) {
    return item->next == list ? NULL : item->next;
}

static inline void *list_first(const struct link *list) { return list_next(list, list); }

static inline void list_append(struct link *list, struct link *item) {
    *item = (struct link){.next = list, .previous = list->previous};
    list->previous->next = item;
    list->previous = item;
}

static inline void list_remove(struct link *item) {
    item->previous->next = item->next;
    item->next->previous = item->previous;
}

static inline void list_move(struct link *list, struct link *item) {
    list_remove(item);
    list_append(list, item);
}

static inline void list_free_items(struct link *list) {
    for (struct link *item = list->next, *next; item != list; item = next) {
        next = item->next;
        free(item);
    }
    list_init(list);
}
