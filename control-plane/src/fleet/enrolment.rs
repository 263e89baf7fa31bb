//! Join tokens, and what using one does.

use rayfleet_startup::{join::Role, tls};
use tonic::Status;

use super::Coordinator;
use crate::{
    clock,
    store::{
        Changes,
        records::{MemberRecord, TokenRecord},
    },
};

fn token_id(secret: &str) -> String {
    tls::fingerprint(secret.as_bytes())
}

impl Coordinator {
    /// Returns the token's secret. Expired tokens are cleared out here, so that an idle fleet writes nothing.
    pub async fn create_token(&mut self, token: TokenRecord) -> Result<String, Status> {
        let secret = hex::encode(rand::random::<[u8; 32]>());
        let now = clock::now();
        let mut changes = Changes::default();
        changes.put(token_id(&secret), &token);
        for (id, _) in self.tokens.extract_if(.., |_, token| token.expires <= now) {
            changes.delete::<TokenRecord>(id);
        }
        self.writer.commit(changes).await?;
        self.tokens.insert(token_id(&secret), token);
        Ok(secret)
    }

    /// Returns the name that the holder of the key may use.
    pub async fn join(&mut self, secret: String, role: Role, key_id: String) -> Result<String, Status> {
        let (id, now) = (token_id(&secret), clock::now());
        let token = self.tokens.get(&id).filter(|token| token.expires > now);
        let token = token.ok_or_else(|| Status::unauthenticated("the token is unknown or has expired"))?.clone();
        if token.role != role {
            return Err(Status::unauthenticated(format!("the token is for a {}", token.role.as_str())));
        }
        match (token.role, &token.used_by) {
            (Role::Member, None) => {
                // A cluster that is rebuilt while it is cordoned stays so.
                let usage = self.members.get_mut(&token.name).map(|member| member.record.usage).unwrap_or_default();
                let member = MemberRecord { labels: token.labels.clone(), key_id: key_id.clone(), joined: now, usage };
                let used = TokenRecord { used_by: Some(key_id), ..token.clone() };
                let mut changes = Changes::default();
                changes.put(&id, &used);
                changes.put(&token.name, &member);
                self.writer.commit(changes).await?;
                self.tokens.insert(id, used);
                self.admit_member(&token.name, member, now);
            }
            (Role::Member, Some(used_by)) if *used_by != key_id => {
                return Err(Status::unauthenticated("another cluster has already joined with the token"));
            }
            _ => {}
        }
        tracing::info!(role = role.as_str(), name = token.name, "joined");
        Ok(token.name)
    }
}
