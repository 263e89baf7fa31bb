// The REST API, with the user's token if there is one. A client certificate needs none.

const TOKEN = "rayfleet-token";

export class Refused extends Error {}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export function setToken(token) {
  if (token) sessionStorage.setItem(TOKEN, token);
  else sessionStorage.removeItem(TOKEN);
}

async function ask(path, query, signal) {
  const headers = hasToken() ? { authorization: `Bearer ${encodeURI(sessionStorage.getItem(TOKEN))}` } : {};
  const response = await fetch(`api/v1/${path}?${new URLSearchParams(query)}`, { headers, signal });
  if (response.ok) return response;
  const { message } = await response.json();
  throw response.status === 401 || response.status === 403 ? new Refused(message) : new Error(message);
}

export async function get(path, query = {}) {
  return (await ask(path, query, AbortSignal.timeout(5000))).json();
}

/** Gives the events of one watch, until that fails. */
export async function* watchServices(resumeToken, signal) {
  const response = await ask("watch/services", { brief: true, resumeToken }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      const event = JSON.parse(line);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the control plane ended the watch");
}
