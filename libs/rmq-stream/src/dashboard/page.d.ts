// The build makes this module from ../../page.

export declare const html: string;
/** Allows the page's own script and styles, and nothing from elsewhere. */
export declare const contentSecurityPolicy: string;
