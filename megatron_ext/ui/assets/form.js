// Keeps the form in the browser's storage. Each field is [name, first value, choices].
(fields) => {
    const key = "megatron_ext.form";
    // What another release has stored may not suit today's field.
    const suits = (value, first, choices) =>
        value?.constructor === first.constructor &&
        (!choices.length || [value].flat().every((each) => choices.includes(each)));
    return {
        empty: () => fields.map(([, first]) => first),
        store(values) {
            const entries = fields.map(([name], place) => [name, values[place]]);
            localStorage.setItem(key, JSON.stringify(Object.fromEntries(entries)));
        },
        recall() {
            const stored = JSON.parse(localStorage.getItem(key)) ?? {};
            return fields.map(([name, ...field]) =>
                suits(stored[name], ...field) ? stored[name] : field[0]);
        },
    };
}
